// Reading ncu's output, with a shell script in its place.
#include "counters.hpp"

#include "../checkpoint/scratch_folder.hpp"

namespace tilepipe::studies {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

constexpr const char* kTwoGroups = R"sh(echo '==PROF== Connected to process 7
"ID","Kernel Name","bytes.sum","stalls.pct"
"","","byte","%"
"0","void product<1, 2>(float *, int)","1,000,000","12.5"
"1","activate()","24","0.25"
"2","unnamed>::end_counted_group()","5","5"
"3","product()","7","80"
"4","unnamed>::end_counted_group()","5","5"')sh";

class StudyCounters : public checkpoint::ScratchFolder {
 protected:
  /// Only the script is on PATH, or nothing if it is empty.
  Counters read_from(const std::string& script, std::size_t groups = 2, double limit_s = 20) {
    if (!script.empty()) {
      permissions(save("#!/bin/sh\n" + script + "\n", "ncu"), std::filesystem::perms::owner_all);
    }
    const std::string path = std::getenv("PATH");
    setenv("PATH", folder().c_str(), 1);
    Counters counters = read_counters({"program"}, {"stalls.pct", "bytes.sum"}, groups, limit_s);
    setenv("PATH", path.c_str(), 1);
    return counters;
  }
};

TEST_F(StudyCounters, AreSummedOverEachGroupInTheOrderAsked) {
  EXPECT_THAT(read_from(kTwoGroups).groups,
              ElementsAre(ElementsAre(12.75, 1000024), ElementsAre(80, 7)));
}

TEST_F(StudyCounters, LeaveTheClocksAlone) {
  EXPECT_THAT(read_from("echo \"==ERROR== $*\"").why_missing, HasSubstr("--clock-control=none"));
}

TEST_F(StudyCounters, SayWhyTheyAreMissing) {
  const auto expect_missing = [](const Counters& counters, const char* reason) {
    EXPECT_TRUE(counters.groups.empty());
    EXPECT_THAT(counters.why_missing, HasSubstr(reason));
  };
  expect_missing(read_from(""), "is not on PATH");
  expect_missing(read_from("echo '==ERROR== ERR_NVGPUCTRPERM' >&2; exit 1"), "ERR_NVGPUCTRPERM");
  expect_missing(read_from(kTwoGroups, 3), "reported 2 of 3");
  expect_missing(read_from(R"(echo '"ID","Kernel Name"'; echo '"0","k"')"),
                 "not report stalls.pct");
  expect_missing(read_from(R"(echo '"ID","Kernel Name","stalls.pct"'; echo '"0","k","n/a"')"),
                 "gives 'n/a' for stalls.pct");
  expect_missing(read_from("/bin/sleep 100", 2, 0.1), "took too long");
}

}  // namespace
}  // namespace tilepipe::studies
