#include "runtime/tuning_cache.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <thread>

#include "plan/planner.hpp"

namespace tilepipe {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

constexpr DType kBf16 = DType::kBFloat16;

gpu::Properties h100() {
  return {"NVIDIA H100 80GB HBM3", 132, 90};
}

ChainShape llama(std::int64_t tokens) {
  return mlp_shape(tokens, 4096, 14336, Activation::kSilu, true);
}

Tuned plan_of_width(int width) {
  return Plan{2, 2, {StagePlan{.tile_width = width}, StagePlan{.tile_width = 128, .splits = 4}}};
}

std::string contents(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

void overwrite(const fs::path& path, std::string_view text) {
  std::ofstream(path, std::ios::binary) << text;
}

class Cache : public testing::Test {
 protected:
  void SetUp() override {
    std::string pattern = fs::temp_directory_path() / "tilepipe-XXXXXX";
    ASSERT_NE(mkdtemp(pattern.data()), nullptr);
    folder_ = pattern;
  }
  void TearDown() override {
    fs::permissions(folder_, fs::perms::owner_all);
    fs::remove_all(folder_);
  }

  [[nodiscard]] const fs::path& folder() const { return folder_; }
  [[nodiscard]] auto file_count() const {
    return std::distance(fs::directory_iterator(folder_), {});
  }
  fs::path save(std::int64_t tokens, const Tuned& tuned) {
    return TuningCache(folder_).save(h100(), kBf16, llama(tokens), tuned).file;
  }
  [[nodiscard]] std::optional<Tuned> find_afresh(std::int64_t tokens) const {
    return TuningCache(folder_).find(h100(), kBf16, llama(tokens));
  }

 private:
  fs::path folder_;
};

TEST_F(Cache, WinnersServeAtOnceAndInLaterProcesses) {
  TuningCache cache(folder() / "not" / "made" / "yet");
  const Tuned cublaslt = gpu::CublasLtChoice{3, 7};
  EXPECT_EQ(cache.save(h100(), kBf16, llama(16), plan_of_width(224)).error, "");
  EXPECT_EQ(cache.save(h100(), kBf16, llama(512), cublaslt).error, "");

  TuningCache later(folder() / "not" / "made" / "yet");
  for (const TuningCache* each : {&cache, &later}) {
    EXPECT_EQ(each->find(h100(), kBf16, llama(16)), plan_of_width(224));
    EXPECT_EQ(each->find(h100(), kBf16, llama(512)), cublaslt);
  }
}

TEST_F(Cache, AWinnerServesOnlyItsGpuAndProblem) {
  save(16, plan_of_width(256));
  const TuningCache cache(folder());
  EXPECT_TRUE(cache.find(h100(), kBf16, llama(16)));
  EXPECT_FALSE(cache.find({"NVIDIA H200", 132, 90}, kBf16, llama(16)));
  EXPECT_FALSE(cache.find({h100().name, 64, 90}, kBf16, llama(16)));
  EXPECT_FALSE(cache.find(h100(), DType::kFloat16, llama(16)));
  EXPECT_FALSE(cache.find(h100(), kBf16, llama(17)));
  EXPECT_FALSE(cache.find(h100(), kBf16, mlp_shape(16, 4096, 14336, Activation::kGelu, true)));
  ChainShape transposed = llama(16);
  transposed.layer_storage[1].transposed = true;
  EXPECT_FALSE(cache.find(h100(), kBf16, transposed));
}

TEST_F(Cache, TuningAgainReplacesTheWinner) {
  TuningCache cache(folder());
  cache.save(h100(), kBf16, llama(16), plan_of_width(224));
  cache.save(h100(), kBf16, llama(16), plan_of_width(96));
  EXPECT_EQ(cache.find(h100(), kBf16, llama(16)), plan_of_width(96));
  EXPECT_EQ(find_afresh(16), plan_of_width(96));
  EXPECT_EQ(file_count(), 1);
}

TEST_F(Cache, ExpertsHaveEntriesOfTheirOwn) {
  const ExpertShape mixtral{llama(16), 8, 2};
  const Tuned plan = Plan{2, 2, {StagePlan{.tile_width = 128}, StagePlan{.tile_width = 192}}};
  TuningCache cache(folder());
  cache.save(h100(), kBf16, mixtral, plan);
  cache.save(h100(), kBf16, llama(16), plan_of_width(224));
  TuningCache later(folder());
  for (const TuningCache* each : {&cache, &later}) {
    EXPECT_EQ(each->find(h100(), kBf16, mixtral), plan);
    EXPECT_EQ(each->find(h100(), kBf16, llama(16)), plan_of_width(224));
    EXPECT_FALSE(each->find(h100(), kBf16, ExpertShape{llama(16), 16, 2}));
    EXPECT_FALSE(each->find(h100(), kBf16, ExpertShape{llama(16), 8, 1}));
  }
  // Either would suit a dense block.
  for (const Tuned& unfit : {plan_of_width(256), Tuned(gpu::CublasLtChoice{})}) {
    cache.save(h100(), kBf16, mixtral, unfit);
    EXPECT_FALSE(TuningCache(folder()).find(h100(), kBf16, mixtral));
  }
}

TEST_F(Cache, EachKernelHasWinnersOfItsOwn) {
  TuningCache cache(folder());
  cache.save(h100(), kBf16, llama(16), plan_of_width(224));
  EXPECT_FALSE(cache.find(h100(), kBf16, llama(16), Kernel::kPortable));
  const fs::path file =
      cache.save(h100(), kBf16, llama(16), plan_of_width(96), Kernel::kPortable).file;
  EXPECT_THAT(contents(file), HasSubstr(R"("kernel": "portable")"));
  TuningCache later(folder());
  for (const TuningCache* each : {&cache, &later}) {
    EXPECT_EQ(each->find(h100(), kBf16, llama(16)), plan_of_width(224));
    EXPECT_EQ(each->find(h100(), kBf16, llama(16), Kernel::kPortable), plan_of_width(96));
  }
}

TEST_F(Cache, OnAnotherGpuAnEntryNeedNotNameItsKernelButMayNotNameHoppers) {
  const gpu::Properties a100{"NVIDIA A100", 108, 80};
  const Tuned cublaslt = gpu::CublasLtChoice{3, 7};
  const fs::path file = TuningCache(folder()).save(a100, kBf16, llama(16), cublaslt).file;
  const std::string field = R"("kernel": "portable",)";
  const std::string text = contents(file);
  ASSERT_THAT(text, HasSubstr(field));
  const auto find_with = [&](std::string_view replacement) {
    overwrite(file, std::string(text).replace(text.find(field), field.size(), replacement));
    return TuningCache(folder()).find(a100, kBf16, llama(16));
  };
  EXPECT_EQ(find_with(""), cublaslt);
  EXPECT_FALSE(find_with(R"("kernel": "hopper",)"));
}

TEST_F(Cache, EachPrecisionHasEntriesOfItsOwn) {
  const std::array main_loops{MainLoop::k16Bit, MainLoop::kFp8, MainLoop::kMxfp8};
  const auto shape = [](MainLoop main_loop) { return with_main_loop(llama(16), main_loop); };
  const auto plan = [&](MainLoop main_loop) {
    return Tuned(
        choose_plan(shape(main_loop), {kHopperSpec, machine_for(h100().name), h100().sms}));
  };
  for (const MainLoop saved : main_loops) {
    const fs::path own = folder() / std::to_string(static_cast<int>(saved));
    TuningCache(own).save(h100(), kBf16, shape(saved), plan(saved));
    for (const MainLoop asked : main_loops) {
      EXPECT_EQ(TuningCache(own).find(h100(), kBf16, shape(asked)),
                asked == saved ? std::optional(plan(saved)) : std::nullopt);
    }
  }
  EXPECT_FALSE(TuningCache(CACHE_V1).find(h100(), kBf16, shape(MainLoop::kFp8)));

  // cuBLASLt would read the bytes as 16-bit values.
  TuningCache(folder()).save(h100(), kBf16, shape(MainLoop::kFp8), gpu::CublasLtChoice{});
  EXPECT_FALSE(TuningCache(folder()).find(h100(), kBf16, shape(MainLoop::kFp8)));
}

TEST_F(Cache, ReadsFormatVersionOne) {
  const TuningCache cache(CACHE_V1);
  EXPECT_EQ(cache.find(h100(), kBf16, llama(16)), plan_of_width(224));
  EXPECT_EQ(cache.find(h100(), kBf16, llama(512)), Tuned(gpu::CublasLtChoice{3, 7}));
  EXPECT_EQ(cache.find(h100(), kBf16, llama(24), Kernel::kPortable), plan_of_width(96));
  EXPECT_TRUE(cache.find(h100(), kBf16, with_main_loop(llama(32), MainLoop::kFp8)));
  EXPECT_TRUE(cache.find(h100(), kBf16, with_main_loop(llama(32), MainLoop::kMxfp8)));
  EXPECT_TRUE(cache.find(h100(), kBf16, ExpertShape{llama(16), 8, 2}));
  EXPECT_THAT(cache.skipped(), testing::IsEmpty());
}

TEST_F(Cache, EightProcessesLoseNothingAndNeverShowAPartialEntry) {
  constexpr int kWriters = 8;
  constexpr int kOwnEntries = 10;
  save(128, plan_of_width(16));
  std::vector<pid_t> children;
  for (int writer = 0; writer < kWriters; ++writer) {
    children.push_back(fork());
    ASSERT_GE(children.back(), 0);
    if (children.back() != 0) continue;
    bool fine = true;
    for (int i = 0; i < kOwnEntries; ++i) {
      fine &= !save(1 + writer * kOwnEntries + i, plan_of_width(16 * (writer + 1))).empty();
      fine &= !save(128, plan_of_width(16 * (writer + 1))).empty();
      fine &= find_afresh(128).has_value();
    }
    _exit(fine ? 0 : 1);
  }
  for (const pid_t child : children) {
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  }
  const TuningCache cache(folder());
  for (int i = 0; i < kWriters * kOwnEntries; ++i) {
    EXPECT_EQ(cache.find(h100(), kBf16, llama(1 + i)), plan_of_width(16 * (i / kOwnEntries + 1)));
  }
  EXPECT_EQ(file_count(), kWriters * kOwnEntries + 1);
}

TEST_F(Cache, LookUpsContinueWhileAnotherThreadSaves) {
  TuningCache cache({});
  cache.save(h100(), kBf16, llama(1), plan_of_width(224));
  std::atomic<bool> done = false;
  const std::jthread writer([&] {
    for (int tokens = 2; tokens < 5000; ++tokens) {
      cache.save(h100(), kBf16, llama(tokens), plan_of_width(96));
      cache.save(h100(), kBf16, llama(1), plan_of_width(224));
    }
    done = true;
  });
  while (!done) ASSERT_EQ(cache.find(h100(), kBf16, llama(1)), plan_of_width(224));
}

TEST_F(Cache, AnEntryCutAtAnyByteIsSkippedAndTunedAgain) {
  save(32, plan_of_width(96));
  const fs::path file = save(16, plan_of_width(224));
  const std::string whole = contents(file);
  for (std::size_t size = 0; size <= whole.rfind('}'); ++size) {
    overwrite(file, whole.substr(0, size));
    ASSERT_FALSE(find_afresh(16)) << size;
  }
  EXPECT_EQ(find_afresh(32), plan_of_width(96));
  save(16, plan_of_width(224));
  EXPECT_EQ(find_afresh(16), plan_of_width(224));
}

TEST_F(Cache, AnInvalidEntryIsSkipped) {
  struct Damage {
    Tuned tuned;
    std::string from;
    std::string to;
  };
  const Tuned plan = plan_of_width(224);
  const Tuned cublaslt = gpu::CublasLtChoice{3, 7};
  for (const auto& [tuned, from, to] : std::vector<Damage>{
           {plan, R"("format_version": 1)", R"("format_version": 2)"},
           {plan, R"("tile_width": 224)", R"("tile_width": 225)"},
           {plan, R"("tile_width": 224)", R"("tile_width": "224")"},
           {plan, R"("splits": 4)", R"("splits": 0)"},
           {plan, R"("cluster_size": 2)", R"("cluster_size": 0)"},
           {plan, R"("tokens": 16)", R"("tokens": 16.5)"},
           {plan, R"("inputs": 4096)", R"("inputs": -4096)"},
           {plan, R"("silu")", R"("swish")"},
           {plan, R"("plan")", R"("pan")"},
           {cublaslt, " 7\n", " 8\n"},
           {cublaslt, " 7\n", " -1\n"},
           {cublaslt, " 7\n", " 7, 0\n"},
       }) {
    const fs::path file = save(16, tuned);
    std::string text = contents(file);
    ASSERT_THAT(text, HasSubstr(from));
    overwrite(file, text.replace(text.find(from), from.size(), to));
    EXPECT_FALSE(find_afresh(16)) << to;
    EXPECT_EQ(TuningCache(folder()).skipped().size(), 1) << to;
  }
}

TEST_F(Cache, OtherFilesAreIgnoredAndKept) {
  fs::copy_file(save(16, plan_of_width(96)), folder() / "v1-backup.json");
  overwrite(folder() / "vocabulary.json", "{}");
  overwrite(folder() / "v2-0123456789abcdef.json", R"({"format_version": 2, "new": []})");
  overwrite(folder() / "v1-deep.json", std::string(30000, '[') + std::string(30000, ']'));
  overwrite(folder() / "v1-huge.json", std::string(1 << 20, ' '));
  fs::create_directory(folder() / "v1-folder.json");
  fs::create_symlink("nowhere", folder() / "v1-dangling.json");
  ASSERT_EQ(mkfifo((folder() / "v1-pipe.json").c_str(), 0600), 0);

  const fs::path file = save(16, plan_of_width(224));
  EXPECT_EQ(find_afresh(16), plan_of_width(224));
  EXPECT_EQ(file_count(), 9);
  const std::vector<std::string> skipped = TuningCache(folder()).skipped();
  EXPECT_EQ(skipped.size(), 7);
  const std::string all = testing::PrintToString(skipped);
  EXPECT_THAT(all, HasSubstr("abcdef.json has format_version 2, but this tilepipe reads 1"));
  EXPECT_THAT(all, HasSubstr("backup.json must be named " + file.filename().string()));
  fs::remove(file);
  EXPECT_FALSE(find_afresh(16));
}

TEST_F(Cache, AReadOnlyDirectoryIsReadAndNewWinnersStayInMemory) {
  save(32, plan_of_width(96));
  fs::permissions(folder(), static_cast<fs::perms>(0555));
  TuningCache cache(folder());
  constexpr uid_t kNobody = 65534;
  const uid_t user = geteuid();
  if (user == 0 && seteuid(kNobody) != 0) GTEST_SKIP() << "root may write anywhere";
  const TuningCache::Saved saved = cache.save(h100(), kBf16, llama(16), plan_of_width(224));
  ASSERT_EQ(seteuid(user), 0);
  EXPECT_EQ(saved.file, "");
  EXPECT_THAT(saved.error, HasSubstr("Permission denied"));
  EXPECT_EQ(cache.find(h100(), kBf16, llama(16)), plan_of_width(224));
  EXPECT_EQ(cache.find(h100(), kBf16, llama(32)), plan_of_width(96));
}

TEST_F(Cache, ADirectoryThatCannotExistStopsNothing) {
  overwrite(folder() / "file", "");
  TuningCache cache(folder() / "file" / "cache");
  EXPECT_THAT(cache.save(h100(), kBf16, llama(16), plan_of_width(224)).error,
              HasSubstr(folder().string()));
  EXPECT_EQ(cache.find(h100(), kBf16, llama(16)), plan_of_width(224));
}

// Each case gets a new process, since the directory is read once and the environment is shared.
TEST(CacheDirectory, FollowsTheEnvironment) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto check = [](const char* own, const char* xdg, const char* home, const char* expected) {
    setenv("TILEPIPE_CACHE_DIR", own, 1);
    setenv("XDG_CACHE_HOME", xdg, 1);
    setenv("HOME", home, 1);
    std::exit(cache_directory() == expected ? 0 : 1);
  };
  EXPECT_EXIT(check("/own", "/xdg", "/me", "/own"), testing::ExitedWithCode(0), "");
  EXPECT_EXIT(check("", "/xdg", "/me", "/xdg/tilepipe"), testing::ExitedWithCode(0), "");
  EXPECT_EXIT(check("", "relative", "/me", "/me/.cache/tilepipe"), testing::ExitedWithCode(0), "");
  EXPECT_EXIT(check("", "", "", ""), testing::ExitedWithCode(0), "");

  const auto look_up = [] {
    setenv("TILEPIPE_CACHE_DIR", CACHE_V1, 1);
    std::exit(find_tuned(h100(), kBf16, llama(16)) == plan_of_width(224) ? 0 : 1);
  };
  EXPECT_EXIT(look_up(), testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace tilepipe
