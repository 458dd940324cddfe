// `warps`: a warp runs one instruction at a time, and its lanes can pass values without memory.
#include <numeric>

#include "arrays.cuh"

namespace tilepipe::studies {
namespace {

constexpr unsigned kAllLanes = ~0U;
constexpr int kBlockWarps = kBlockThreads / kWarpSize;
constexpr int kBranchRounds = 1024;
constexpr int kCombiningRounds = 32;

/// Each path is its own code, and all cost the same.
template <int kPath>
__host__ __device__ unsigned scramble(unsigned value) {
#ifdef __CUDA_ARCH__
#pragma unroll 16
#endif
  for (int round = 0; round < kBranchRounds; ++round)
    value = (value ^ (value >> 15)) * (2654435761U + 2 * kPath);
  return value;
}

__host__ __device__ unsigned take_path(int path, unsigned value) {
  switch (path) {
    case 0: return scramble<0>(value);
    case 1: return scramble<1>(value);
    case 2: return scramble<2>(value);
    case 3: return scramble<3>(value);
    case 4: return scramble<4>(value);
    case 5: return scramble<5>(value);
    case 6: return scramble<6>(value);
    default: return scramble<7>(value);
  }
}

/// `together` neighbouring threads take the same path.
__global__ void branch(const unsigned* values, unsigned* results, int paths, int together) {
  results[thread_index()] = take_path(threadIdx.x / together % paths, values[threadIdx.x]);
}

// Each of these four gives a thread its result for the values of the whole block.

__device__ unsigned sum_in_shared(unsigned value, unsigned* shared) {
  shared[threadIdx.x] = value;
  __syncthreads();
  for (int half = kBlockThreads / 2; half > 0; half /= 2) {
    if (threadIdx.x < half) shared[threadIdx.x] += shared[threadIdx.x + half];
    __syncthreads();
  }
  return shared[0];
}

__device__ unsigned sum_by_shuffles(unsigned value, unsigned* shared) {
  for (int step = 1; step < kWarpSize; step *= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  if (threadIdx.x % kWarpSize == 0) shared[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  unsigned sum = 0;
  for (int warp = 0; warp < kBlockWarps; ++warp) sum += shared[warp];
  return sum;
}

__device__ unsigned scan_in_shared(unsigned value, unsigned* shared) {
  // The steps write the two halves in turn, so each needs only one barrier.
  for (int step = 1, half = 0; step < kBlockThreads; step *= 2, half ^= kBlockThreads) {
    shared[half + threadIdx.x] = value;
    __syncthreads();
    if (threadIdx.x >= step) value += shared[half + threadIdx.x - step];
  }
  return value;
}

template <int kLanes>
__device__ unsigned scan_lanes(unsigned value) {
  for (int step = 1; step < kLanes; step *= 2) {
    const unsigned earlier = __shfl_up_sync(kAllLanes, value, step);
    if (threadIdx.x % kWarpSize >= step) value += earlier;
  }
  return value;
}

__device__ unsigned scan_by_shuffles(unsigned value, unsigned* shared) {
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  value = scan_lanes<kWarpSize>(value);
  if (lane == kWarpSize - 1) shared[warp] = value;
  __syncthreads();
  // The first warp scans the warps' totals.
  if (warp == 0) shared[kWarpSize + lane] = scan_lanes<kBlockWarps>(shared[lane % kBlockWarps]);
  __syncthreads();
  return warp == 0 ? value : value + shared[kWarpSize + warp - 1];
}

/// Each round feeds the next, so the time is that of combining and not of global memory.
template <unsigned (*kCombine)(unsigned, unsigned*)>
__global__ void combine_in_rounds(const unsigned* values, unsigned* results) {
  __shared__ alignas(16) unsigned shared[2 * kBlockThreads];
  const unsigned own = values[thread_index()];
  unsigned value = own;
#pragma unroll 1
  for (int round = 0; round < kCombiningRounds; ++round) {
    value = own ^ (kCombine(value, shared) >> 1);
    __syncthreads();
  }
  results[thread_index()] = value;
}

std::vector<unsigned> combined_on_host(const std::vector<unsigned>& own, bool is_scan) {
  std::vector<unsigned> values = own;
  for (std::size_t first = 0; first < own.size(); first += kBlockThreads) {
    unsigned* block = values.data() + first;
    for (int round = 0; round < kCombiningRounds; ++round) {
      std::partial_sum(block, block + kBlockThreads, block);
      const unsigned sum = block[kBlockThreads - 1];
      for (int i = 0; i < kBlockThreads; ++i) {
        block[i] = own[first + i] ^ ((is_scan ? block[i] : sum) >> 1);
      }
    }
  }
  return values;
}

void show_divergence(Lab& lab, const std::vector<unsigned>& own, const Array<unsigned>& values) {
  Table& table =
      lab.table("divergence", "The same work on several paths, chosen by warp or by lane",
                {{"paths"}, {"uniform_us", 1}, {"divergent_us", 1}, {"slowdown", 2}});
  for (const int paths : {1, 2, 4, 8}) {
    const auto checked_us = [&](int together) {
      const Array<unsigned> results(lab, values.size());
      const double time_us = lab.time_us([&](cudaStream_t stream) {
        branch<<<blocks_for(values.size()), kBlockThreads, 0, stream>>>(
            values.data(), results.data(), paths, together);
      });
      std::vector<unsigned> expected(own.size());
      for (int i = 0; i < std::ssize(own); ++i) {
        expected[i] = i < kBlockThreads ? take_path(i / together % paths, own[i])
                                        : expected[i - kBlockThreads];
      }
      lab.check(text("%d paths in runs of %d", paths, together),
                count_wrong(results.to_host().data(), expected));
      return time_us;
    };
    const double uniform_us = checked_us(kWarpSize), divergent_us = checked_us(1);
    table.add({paths, uniform_us, divergent_us, divergent_us / uniform_us});
  }
  table.say(
      "Eight paths take %.2f times as long as one if each warp keeps to one, and %.1f times "
      "if its lanes part.",
      table.at({8}, "uniform_us") / table.at({1}, "uniform_us"),
      table.at({8}, "divergent_us") / table.at({1}, "divergent_us"));
}

void show_combining(Lab& lab, const std::vector<unsigned>& own, const Array<unsigned>& values) {
  Table& table = lab.table(
      "combining", text("%d rounds over each block of %d threads", kCombiningRounds, kBlockThreads),
      {{"operation"}, {"shared_memory_us", 1}, {"shuffles_us", 1}, {"speedup", 2}});
  for (const bool is_scan : {false, true}) {
    const char* operation = is_scan ? "prefix scan" : "reduction";
    const std::vector<unsigned> expected = combined_on_host(own, is_scan);
    const auto checked_us = [&](auto kernel, const char* method) {
      const Array<unsigned> results(lab, values.size());
      const double time_us = lab.time_us([&](cudaStream_t stream) {
        kernel<<<blocks_for(values.size()), kBlockThreads, 0, stream>>>(values.data(),
                                                                        results.data());
      });
      lab.check(text("%s %s", operation, method), count_wrong(results.to_host().data(), expected));
      return time_us;
    };
    const double shared_us =
        checked_us(is_scan ? combine_in_rounds<scan_in_shared> : combine_in_rounds<sum_in_shared>,
                   "in shared memory");
    const double shuffles_us = checked_us(
        is_scan ? combine_in_rounds<scan_by_shuffles> : combine_in_rounds<sum_by_shuffles>,
        "by shuffles");
    table.add({operation, shared_us, shuffles_us, shared_us / shuffles_us});
    table.say("A %s by shuffles has %s, and %.1f times the speed.", operation,
              is_scan ? "2 barriers in place of 8" : "1 barrier in place of 9",
              shared_us / shuffles_us);
  }
}

}  // namespace

void study_warps(Lab& lab) {
  const std::vector<unsigned> own = random_words(lab.gpu.multiProcessorCount * 8192);
  const Array<unsigned> values(lab, own);
  show_divergence(lab, own, values);
  show_combining(lab, own, values);
}

}  // namespace tilepipe::studies
