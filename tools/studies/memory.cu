// `memory`: what each level of memory gives, and what the pattern of accesses costs.
#include <algorithm>
#include <numeric>

#include "arrays.cuh"
#include "backend/cuda/runtime.hpp"
#include "probes.hpp"

namespace tilepipe::studies {
namespace {

constexpr unsigned kVectorSize = 1 << 24;
constexpr std::size_t kVectorBytes = kVectorSize * sizeof(float);
constexpr int kBanks = 32;
constexpr int kColumnRounds = 64;

/// Every element is added once, but neighbouring lanes take elements `stride` apart.
__global__ void add_vectors(const float* a, const float* b, float* sum, unsigned stride) {
  const unsigned place = thread_index() * stride;
  const unsigned index = place % kVectorSize + place / kVectorSize;
  sum[index] = a[index] + b[index];
}

/// Each lane adds up its own row of a 32 x 32 tile, so a warp reads one column at a time. Rows lie
/// `width` words apart.
__global__ void add_rows(const unsigned* values, unsigned* sums, int width) {
  __shared__ unsigned tile[kBanks * 2 * kBanks];
  for (int i = threadIdx.x; i < kBanks * kBanks; i += blockDim.x) {
    tile[i / kBanks * width + i % kBanks] = values[i];
  }
  __syncthreads();
  const volatile unsigned* row = tile + threadIdx.x % kWarpSize * width;
  unsigned sum = 0;
#pragma unroll 1
  for (int round = 0; round < kColumnRounds; ++round) {
    for (int column = 0; column < kBanks; ++column) sum += row[column];
  }
  sums[thread_index()] = sum;
}

void show_levels(Lab& lab) {
  Table& table = lab.table("levels", "Each level of memory",
                           {{"level"},
                            {"footprint_kib"},
                            {"latency_cycles"},
                            {"latency_ns"},
                            {"gb_per_s"},
                            {"one_sm_gb_per_s"}});
  for (const Level level : {Level::kShared, Level::kL1, Level::kL2, Level::kDram}) {
    const double all_sms = read_gb_per_s(lab, level);
    const Latency load = latency(lab, level);
    table.add({name(level), footprint_bytes(lab, level) >> 10, load.cycles, load.ns, all_sms,
               read_gb_per_s(lab, level, /*on_one_sm=*/true)});
  }
  const double dram_rate = table.at({"DRAM"}, "gb_per_s");
  table.say("Shared memory gives %.1f times DRAM's bandwidth, and L2 %.1f times.",
            table.at({"shared"}, "gb_per_s") / dram_rate, table.at({"L2"}, "gb_per_s") / dram_rate);
  table.say("To keep DRAM busy, each SM needs at least %.0f KiB of loads in flight.",
            dram_rate * table.at({"DRAM"}, "latency_ns") / lab.gpu.multiProcessorCount / 1024);

  Table& sweep = lab.table("latency", "The latency of a load, by the memory that a chain covers",
                           {{"footprint_kib"}, {"latency_cycles"}});
  for (std::int64_t bytes = 16 << 10; bytes <= footprint_bytes(lab, Level::kDram); bytes *= 2) {
    sweep.add({bytes >> 10, global_latency(lab, bytes).cycles});
  }
  const auto reach_kib = [&](const char* level) {
    const double limit = 1.25 * table.at({level}, "latency_cycles");
    std::size_t row = 0;
    while (row + 1 < sweep.rows.size() && sweep.at_row(row + 1, "latency_cycles") < limit) ++row;
    return sweep.at_row(row, "footprint_kib");
  };
  sweep.say(
      "A load stays near L1's latency up to %.0f KiB, and near L2's up to %.0f MiB of its %d.",
      reach_kib("L1"), reach_kib("L2") / 1024, lab.gpu.l2CacheSize >> 20);
}

void show_vector_add(Lab& lab) {
  const Array<float> a = random_array(lab, kVectorSize), b = random_array(lab, kVectorSize);
  const Array<float> sum(lab, kVectorSize);
  const std::vector<float> host_a = a.to_host(), host_b = b.to_host();
  std::vector<float> expected(kVectorSize);
  const double cpu_us = wall_us([&] {
    std::transform(host_a.begin(), host_a.end(), host_b.begin(), expected.begin(), std::plus());
  });

  // The host's a, b and sum lie one after another: in ordinary memory, and in pinned memory.
  std::vector<float> pageable(3 * kVectorSize);
  float* pinned = nullptr;
  gpu::require(cudaMallocHost(&pinned, 3 * kVectorBytes), "allocating pinned memory");
  const std::shared_ptr<void> pinned_owner(pinned, cudaFreeHost);
  for (float* host : {pageable.data(), pinned}) {
    std::copy(host_b.begin(), host_b.end(), std::copy(host_a.begin(), host_a.end(), host));
  }

  Table& table = lab.table(
      "vector_add",
      text("Adding two vectors of %u floats, alone and with host copies", kVectorSize),
      {{"stride"}, {"kernel_us"}, {"gb_per_s"}, {"with_pinned_us"}, {"with_pageable_us"}});
  for (const unsigned stride : {1, 2, 4, 8, 32}) {
    const Launch add = [&](cudaStream_t stream) {
      add_vectors<<<blocks_for(kVectorSize), kBlockThreads, 0, stream>>>(a.data(), b.data(),
                                                                         sum.data(), stride);
    };
    const auto with_copies_us = [&](float* host) {
      for (const Array<float>& stale : {a, b, sum}) stale.poison();
      float* result = host + 2 * kVectorSize;
      std::fill_n(result, kVectorSize, NAN);
      const double time_us = lab.run([&](cudaStream_t stream) {
        cudaMemcpyAsync(a.data(), host, kVectorBytes, cudaMemcpyDefault, stream);
        cudaMemcpyAsync(b.data(), host + kVectorSize, kVectorBytes, cudaMemcpyDefault, stream);
        add(stream);
        cudaMemcpyAsync(result, sum.data(), kVectorBytes, cudaMemcpyDefault, stream);
      });
      lab.check(text("vector add, stride %u", stride), count_wrong(result, expected));
      return time_us;
    };
    const double kernel_us = lab.time_us(add);
    table.add({stride, kernel_us, gb_per_s(3.0 * kVectorBytes, kernel_us), with_copies_us(pinned),
               with_copies_us(pageable.data())});
  }
  const double coalesced_us = table.at({1}, "kernel_us"),
               pinned_us = table.at({1}, "with_pinned_us");
  table.say(
      "At stride 8 each lane has a sector to itself, and the kernel takes %.1f times as long.",
      table.at({8}, "kernel_us") / coalesced_us);
  table.say("Copies are %.0f%% of the time even from pinned memory, at %.0f GB/s.",
            100 * (1 - coalesced_us / pinned_us),
            gb_per_s(3.0 * kVectorBytes, pinned_us - coalesced_us));
  table.say(
      "One CPU core takes %.0f us: %.0f times the kernel, but %.1f times the GPU with "
      "pageable copies.",
      cpu_us, cpu_us / coalesced_us, cpu_us / table.at({1}, "with_pageable_us"));
}

void show_bank_conflicts(Lab& lab) {
  const std::vector<unsigned> values = random_words(kBanks * kBanks);
  const Array<unsigned> tile(lab, values), sums(lab, lab.gpu.multiProcessorCount * 2048);
  std::vector<unsigned> expected(sums.size());
  for (std::size_t thread = 0; thread < expected.size(); ++thread) {
    const auto row = values.begin() + thread % kWarpSize * kBanks;
    expected[thread] = kColumnRounds * std::accumulate(row, row + kBanks, 0U);
  }
  Table& table =
      lab.table("bank_conflicts", "Reading the columns of a 32 x 32 tile in shared memory",
                {{"padding_words"}, {"lanes_per_bank"}, {"time_us", 1}, {"gb_per_s"}});
  for (const int padding : {0, 16, 8, 4, 2, 1}) {
    sums.poison();
    const double time_us = lab.time_us([&](cudaStream_t stream) {
      add_rows<<<blocks_for(sums.size()), kBlockThreads, 0, stream>>>(tile.data(), sums.data(),
                                                                      kBanks + padding);
    });
    lab.check(text("rows padded by %d", padding), count_wrong(sums.to_host().data(), expected));
    const double bytes = 1.0 * sums.size() * kColumnRounds * kBanks * sizeof(unsigned);
    table.add({padding, std::gcd(kBanks + padding, kBanks), time_us, gb_per_s(bytes, time_us)});
  }
  table.say(
      "Without padding all 32 lanes take turns at one bank. One word of it gives %.1f times "
      "the speed.",
      table.at({0}, "time_us") / table.at({1}, "time_us"));
}

}  // namespace

void study_memory(Lab& lab) {
  show_levels(lab);
  show_vector_add(lab);
  show_bank_conflicts(lab);
}

}  // namespace tilepipe::studies
