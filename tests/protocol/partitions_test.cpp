#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <set>

#include "backend/buffer.hpp"
#include "backend/gpus.hpp"
#include "gpu_kernels.hpp"
#include "tilepipe/errors.hpp"

namespace tilepipe::protocol {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(Partitions, ABadCountOrAMissingGpuIsRefused) {
  EXPECT_THAT([] { partitions(0); }, ThrowsMessage<InvalidArgument>(HasSubstr("count is 0")));
  EXPECT_THAT([] { partitions(2, gpu::count()); },
              ThrowsMessage<InvalidArgument>(HasSubstr("cannot use GPU")));
}

class GpuPartitions : public testing::Test {
 protected:
  void SetUp() override {
    if (gpu::count() == 0 || gpu::properties(0).compute_capability != 90) {
      GTEST_SKIP() << "there is no Hopper GPU";
    }
  }
};

/// The SMs on which twice as many blocks as fit have run.
std::set<std::uint32_t> sms_used(const Partition& partition, int cluster_size, bool in_graph) {
  std::vector<std::uint32_t> sm_ids(2 * partition.sms());
  Buffer log(Device::cuda(), sm_ids.size() * sizeof(std::uint32_t));
  const auto stream = partition.make_stream();
  const auto launch = [&] {
    launch_sm_log(std::ssize(sm_ids), cluster_size, static_cast<std::uint32_t*>(log.data()),
                  stream.get());
  };
  const auto graph = in_graph ? capture(stream.get(), launch) : nullptr;
  for (int run = 0; run < 2; ++run) {
    log.fill(0xFF);
    if (in_graph) {
      // On a stream of the whole GPU, so that only the node can hold the partition.
      EXPECT_EQ(cudaGraphLaunch(graph.get(), cudaStreamPerThread), cudaSuccess);
    } else {
      launch();
    }
  }
  log.download(sm_ids.data(), log.bytes());
  return {sm_ids.begin(), sm_ids.end()};
}

TEST_F(GpuPartitions, KernelsFillTheirOwnSmsAndNoOthers) {
  for (const int count : {1, 2, 4, 8}) {
    const std::vector<Partition> parts = partitions(count);
    ASSERT_EQ(parts.size(), count);
    EXPECT_EQ(parts[0].sms(),
              count == 1 ? gpu::properties(0).sms : gpu::properties(0).sms / count / 8 * 8);
    std::set<std::uint32_t> all;
    for (int index = 0; index < count; ++index) {
      SCOPED_TRACE(testing::Message() << "partition " << index << " of " << count);
      EXPECT_EQ(parts[index].index(), index);
      const std::set<std::uint32_t> own = sms_used(parts[index], 1, false);
      EXPECT_EQ(own.size(), parts[0].sms());
      EXPECT_EQ(sms_used(parts[index], 2, false), own);
      EXPECT_EQ(sms_used(parts[index], 1, true), own);
      EXPECT_EQ(sms_used(parts[index], 2, true), own);
      // Pipelines rely on this to tell which stages share SMs.
      if (index == count - 1) {
        EXPECT_EQ(sms_used(partitions(count)[index], 1, false), own);
      }
      all.insert(own.begin(), own.end());
    }
    EXPECT_EQ(all.size(), count * parts[0].sms());
  }
}

TEST_F(GpuPartitions, TooManyAreRefused) {
  EXPECT_THAT([] { partitions(1000); },
              ThrowsMessage<InvalidArgument>(HasSubstr("do not split into so many")));
}

TEST_F(GpuPartitions, AskingAgainAndMakingStreamsLeaksNothing) {
  const Buffer log(Device::cuda(), 8);
  const auto free_bytes_after = [&](int rounds) {
    for (int round = 0; round < rounds; ++round) {
      const auto stream = partitions(2)[round % 2].make_stream();
      launch_sm_log(2, 2, static_cast<std::uint32_t*>(log.data()), stream.get());
      EXPECT_EQ(cudaStreamSynchronize(stream.get()), cudaSuccess);
    }
    std::size_t free_bytes = 0;
    std::size_t total_bytes = 0;
    EXPECT_EQ(cudaMemGetInfo(&free_bytes, &total_bytes), cudaSuccess);
    return free_bytes;
  };
  const std::size_t before = free_bytes_after(4);
  constexpr std::size_t kSlackBytes = 4 << 20;
  EXPECT_GE(free_bytes_after(24) + kSlackBytes, before);
}

}  // namespace
}  // namespace tilepipe::protocol
