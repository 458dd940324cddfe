#include "checkpoint/output_file.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include "checkpoint/input_file.hpp"
#include "scratch_folder.hpp"

namespace tilepipe::checkpoint {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

void write_new(const fs::path& path) {
  OutputFile(path).write({std::as_bytes(std::span(std::string_view("new")))});
}

using Output = ScratchFolder;

TEST_F(Output, ChangesNothingUntilItIsWritten) {
  const OutputFile existing(save("old"));
  const OutputFile fresh(folder() / "fresh");
  EXPECT_EQ(contents(folder() / "file"), "old");
  EXPECT_EQ(std::distance(fs::directory_iterator(folder()), {}), 1);
}

TEST_F(Output, ReplacesTheFileUnderAReaderAndKeepsItsPermissions) {
  const fs::path path = save("old contents");
  const fs::perms private_file = fs::perms::owner_read | fs::perms::owner_write;
  fs::permissions(path, private_file);
  InputFile reader(path);
  write_new(path);
  EXPECT_EQ(reader.read(100), "old contents");
  EXPECT_EQ(contents(path), "new");
  EXPECT_EQ(fs::status(path).permissions(), private_file);
  EXPECT_EQ(std::distance(fs::directory_iterator(folder()), {}), 1);
}

TEST_F(Output, WritesThroughLinksEvenToAFileThatIsNotThereYet) {
  fs::create_symlink("target", folder() / "inner");
  fs::create_symlink(folder() / "inner", folder() / "outer");
  EXPECT_TRUE(same_destination(folder() / "outer", folder() / "target"));
  EXPECT_FALSE(same_destination(folder() / "outer", folder() / "other"));
  write_new(folder() / "outer");
  EXPECT_TRUE(fs::is_symlink(folder() / "outer"));
  EXPECT_EQ(contents(folder() / "target"), "new");
}

TEST_F(Output, WritesIntoAPipeWithoutReplacingIt) {
  const fs::path pipe = folder() / "pipe";
  ASSERT_EQ(mkfifo(pipe.c_str(), 0600), 0);
  const File reader(fdopen(open(pipe.c_str(), O_RDONLY | O_NONBLOCK), "r"), std::fclose);
  write_new(pipe);
  std::string arrived(3, '\0');
  EXPECT_EQ(read(fileno(reader.get()), arrived.data(), arrived.size()), 3);
  EXPECT_EQ(arrived, "new");
  EXPECT_TRUE(fs::is_fifo(pipe));
}

TEST_F(Output, RefusesBadPathsAtOnce) {
  const auto verdict = [](const fs::path& path) {
    return verdict_on([&] { return OutputFile(path); });
  };
  fs::create_symlink("loop", folder() / "loop");
  EXPECT_THAT(verdict(folder() / "loop"), HasSubstr("form a loop"));
  EXPECT_THAT(verdict(folder()), HasSubstr("Is a directory"));
  EXPECT_THAT(verdict(folder() / "absent" / "file"), HasSubstr("its folder"));
  EXPECT_THAT(verdict(save("old") / "file"), HasSubstr("Not a directory"));
  EXPECT_THAT(verdict(""), HasSubstr("empty"));
}

}  // namespace
}  // namespace tilepipe::checkpoint
