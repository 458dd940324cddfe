#include <bit>

#include "arrays.cuh"
#include "probes.hpp"

namespace tilepipe::studies {
namespace {

constexpr int kOnChipBytes = 16 << 10;
constexpr int kLineBytes = 128;
constexpr int kChasedLoads = 4000;
constexpr int kProbeThreads = 512;

/// Visits every line once, in an order that no prefetcher follows. `lines` is a power of two.
__host__ __device__ unsigned next_line(unsigned line, unsigned lines) {
  return (line * 1664525 + 1013904223) & (lines - 1);
}

struct alignas(kLineBytes) Line {
  const Line* next;
};

struct Chase {
  long long cycles;
  long long ns;
  long long last_line;
};

__device__ long long now_ns() {
  long long time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

/// Each load's address is the result of the one before, so their latencies add up.
template <typename Position, typename Follow>
__device__ Position time_chase(Position position, Follow follow, Chase* result) {
  const long long start_ns = now_ns();
  const long long start = clock64();
#pragma unroll 16
  for (int load = 0; load < kChasedLoads; ++load) position = follow(position);
  result->cycles = clock64() - start;
  result->ns = now_ns() - start_ns;
  return position;
}

__global__ void link_lines(Line* lines, unsigned count) {
  const unsigned line = thread_index();
  if (line < count) lines[line].next = lines + next_line(line, count);
}

__global__ void chase_global(const Line* lines, unsigned count, Chase* result) {
  const auto follow = [](const Line* line) {
    asm volatile("ld.global.ca.u64 %0, [%0];" : "+l"(line));
    return line;
  };
  // Reading every line leaves as many in the caches as fit.
  int broken = 0;
  for (unsigned line = threadIdx.x; line < count; line += blockDim.x) {
    broken |= follow(lines + line) == nullptr;
  }
  if (__syncthreads_or(broken) || threadIdx.x != 0) return;
  result->last_line = time_chase(lines, follow, result) - lines;
}

__global__ void chase_shared(Chase* result) {
  constexpr unsigned kLines = kOnChipBytes / kLineBytes;
  __shared__ unsigned lines[kLines][kLineBytes / sizeof(unsigned)];
  const auto first = static_cast<unsigned>(__cvta_generic_to_shared(lines));
  for (unsigned line = 0; line < kLines; ++line) {
    lines[line][0] = first + next_line(line, kLines) * kLineBytes;
  }
  const auto follow = [](unsigned address) {
    asm volatile("ld.shared.u32 %0, [%0];" : "+r"(address)::"memory");
    return address;
  };
  result->last_line = (time_chase(first, follow, result) - first) / kLineBytes;
}

Latency checked_latency(Lab& lab, const Array<Chase>& result, std::int64_t bytes) {
  unsigned line = 0;
  for (int load = 0; load < kChasedLoads; ++load) line = next_line(line, bytes / kLineBytes);
  const Chase chase = result.to_host().front();
  lab.check(text("the end of a chain through %ld bytes", bytes), chase.last_line != line);
  return {1.0 * chase.cycles / kChasedLoads, 1.0 * chase.ns / kChasedLoads};
}

/// The words repeat with a prime period, so that the host can add up billions of them at once.
constexpr unsigned kPeriod = 1021;

__host__ __device__ unsigned word_at(std::uint64_t index) {
  const unsigned phase = index % kPeriod + 1;
  return phase * phase * 2654435761U;
}

unsigned sum_of_words(std::uint64_t count) {
  unsigned sum = 0;
  for (unsigned phase = 0; phase < kPeriod; ++phase) {
    sum += word_at(phase) * static_cast<unsigned>(count / kPeriod + (phase < count % kPeriod));
  }
  return sum;
}

__global__ void write_words(unsigned* words) {
  words[thread_index()] = word_at(thread_index());
}

/// The grid goes round and round `count` vectors, a power of two, and adds up their words.
template <Level kLevel>
__global__ void __launch_bounds__(1024)
    read_words(const uint4* vectors, unsigned count, int steps, unsigned* total) {
  __shared__ uint4 copy[kLevel == Level::kShared ? kOnChipBytes / sizeof(uint4) : 1];
  if constexpr (kLevel == Level::kShared) {
    for (unsigned i = threadIdx.x; i < count; i += blockDim.x) copy[i] = vectors[i];
    __syncthreads();
  }
  unsigned sum = 0;
  unsigned next = thread_index();
#pragma unroll 8
  for (int step = 0; step < steps; ++step, next += gridDim.x * blockDim.x) {
    const unsigned index = next & (count - 1);
    const uint4 words = kLevel == Level::kShared ? copy[index]
                        : kLevel == Level::kL1   ? __ldca(vectors + index)
                                                 : __ldcg(vectors + index);
    sum += words.x + words.y + words.z + words.w;
  }
  sum = __reduce_add_sync(~0U, sum);
  if (threadIdx.x % kWarpSize == 0) atomicAdd(total, sum);
}

}  // namespace

const char* name(Level level) {
  constexpr const char* kNames[] = {"shared", "L1", "L2", "DRAM"};
  return kNames[static_cast<int>(level)];
}

std::int64_t footprint_bytes(const Lab& lab, Level level) {
  const std::uint64_t l2_bytes = lab.gpu.l2CacheSize;
  // Where L2 has two halves, each keeps its own copy of what its SMs read.
  if (level == Level::kL2) return std::bit_floor(l2_bytes / 4);
  return level == Level::kDram ? std::bit_ceil(l2_bytes * 16) : kOnChipBytes;
}

Latency global_latency(Lab& lab, std::int64_t bytes) {
  const Array<Line> lines(lab, bytes / kLineBytes);
  const Array<Chase> result(lab, 1);
  lab.run([&](cudaStream_t stream) {
    link_lines<<<blocks_for(lines.size()), kBlockThreads, 0, stream>>>(lines.data(), lines.size());
    chase_global<<<1, 1024, 0, stream>>>(lines.data(), lines.size(), result.data());
  });
  return checked_latency(lab, result, bytes);
}

Latency latency(Lab& lab, Level level) {
  if (level != Level::kShared) return global_latency(lab, footprint_bytes(lab, level));
  const Array<Chase> result(lab, 1);
  lab.run([&](cudaStream_t stream) { chase_shared<<<1, 1, 0, stream>>>(result.data()); });
  return checked_latency(lab, result, kOnChipBytes);
}

double read_gb_per_s(Lab& lab, Level level, bool on_one_sm) {
  const Array<unsigned> words(lab, footprint_bytes(lab, level) / sizeof(unsigned));
  const Array<unsigned> total(lab, std::vector<unsigned>(1));
  const auto kernel = level == Level::kShared ? read_words<Level::kShared>
                      : level == Level::kL1   ? read_words<Level::kL1>
                                              : read_words<Level::kL2>;
  const int threads = on_one_sm ? 1024 : kProbeThreads;
  const int blocks = on_one_sm ? 1
                               : lab.gpu.multiProcessorCount *
                                     Lab::resident_blocks(reinterpret_cast<void*>(kernel), threads);
  // One SM alone must get through more than L2 holds too.
  const int steps = on_one_sm ? 16384 : 1024;
  const Launch read = [&](cudaStream_t stream) {
    kernel<<<blocks, threads, 0, stream>>>(reinterpret_cast<const uint4*>(words.data()),
                                           words.size() / 4, steps, total.data());
  };
  lab.run([&](cudaStream_t stream) {
    write_words<<<blocks_for(words.size()), kBlockThreads, 0, stream>>>(words.data());
    read(stream);
  });
  const std::uint64_t count = std::uint64_t{4} * blocks * threads * steps;
  const unsigned expected =
      count / words.size() * sum_of_words(words.size()) + sum_of_words(count % words.size());
  lab.check(text("the sum of words from %s", name(level)), total.to_host().front() != expected);
  return gb_per_s(1.0 * count * sizeof(unsigned), lab.time_us(read));
}

}  // namespace tilepipe::studies
