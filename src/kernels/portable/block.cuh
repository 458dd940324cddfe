// One thread block's shared memory, its current task, and the way in which it waits for others.
#pragma once

#include "kernels/element.cuh"
#include "kernels/portable/parameters.hpp"
#include "kernels/ptx/launch_control.cuh"

namespace tilepipe::kernels::portable {

inline constexpr int kWarps = kThreads / 32;
/// The main loop's ring, and after it the epilogue's sums and residual.
inline constexpr int kBufferBytes = 98 * 1024;
/// A piece is the 16 bytes that a thread moves at once.
inline constexpr int kPieceBytes = 16;
inline constexpr int kPieceValues = kPieceBytes / kElementBytes;

/// For a value that all lanes have. This convinces ptxas of that, so that the code after it can use
/// uniform registers and needs fewer instructions.
__device__ __forceinline__ int same_in_warp(int value) {
  return __reduce_max_sync(~0U, value);
}

struct SharedStorage {
  Task task;
  int ticket;  ///< kNoTicket tells the block to leave.
  int rank;
  std::uint32_t epoch;
  int row_tiles;  ///< Of all experts.
  std::uint64_t start_ns;
  int first_missing[kWarps];
  float norm_totals[kWarps];
  /// The main loop has no registers to spare for these.
  TicketSource tickets;
  ptx::LaunchControl launch_control;
  /// It runs on into whatever shared memory the launch has beyond kSharedBytes.
  alignas(1024) std::uint8_t buffer[kBufferBytes];
};
static_assert(sizeof(SharedStorage) <= kSharedBytes);

/// All threads call its methods together.
struct Block {
  const Parameters& parameters;
  SharedStorage& shared;
  /// Set once an input has missed its deadline. From then on every tile is stored as NaN.
  bool is_poisoned = false;

  [[nodiscard]] __device__ __forceinline__ const Schedule& schedule() const {
    return parameters.schedule;
  }
  [[nodiscard]] __device__ __forceinline__ std::uint32_t buffer_address() const {
    return static_cast<std::uint32_t>(__cvta_generic_to_shared(shared.buffer));
  }
  [[nodiscard]] __device__ __forceinline__ Deadline deadline() const {
    return {parameters.timeout_ns, &parameters.signals.header->abandoned, shared.epoch};
  }

  /// Where the tracer wants the task's times. It is null in all threads but the first.
  [[nodiscard]] __device__ __forceinline__ TaskRecord* record() const {
    if (parameters.probe.records == nullptr || ptx::thread_number() != 0) return nullptr;
    return parameters.probe.records + shared.ticket * schedule().cluster_size + shared.rank;
  }
  __device__ __forceinline__ void mark(std::uint64_t TaskRecord::*time) const {
    if (TaskRecord* target = record()) target->*time = now_ns();
  }

  __device__ __forceinline__ void delay_if_probed() const {
    const Probe& probe = parameters.probe;
    if (probe.delayed_stage < 0 || !probe.delays(shared.task.stage, shared.ticket)) return;
    const std::uint64_t start_ns = now_ns();
    while (static_cast<std::int64_t>(now_ns() - start_ns) < probe.delay_ns) __nanosleep(200);
  }

  /// Waits until the flags before `needed` are published, and returns the first one that is not.
  __device__ __forceinline__ int await_flags(FlagRange flags, int needed) {
    if (is_poisoned || parameters.probe.skip_waits) return flags.end;
    TaskRecord* times = record();
    if (times != nullptr) times->input_wait_ns -= now_ns();
    const WaitResult result = await(
        deadline(), [&] { return (flags.begin = first_missing(flags)) >= needed; },
        [](bool decision) { return __syncthreads_or(decision) != 0; });
    if (times != nullptr) times->input_wait_ns += now_ns();
    if (result == WaitResult::kTimedOut) report(shared.task, flags.begin);
    is_poisoned = result != WaitResult::kReady;
    return is_poisoned ? flags.end : flags.begin;
  }

  /// For the one thread whose wait timed out.
  __device__ __forceinline__ void report(const Task& work, int flag) const {
    record_miss(*parameters.missed_deadline, schedule(), work, flag, shared.epoch,
                observe(parameters.signals.flags[flag]));
  }

  /// One kernel serves both number formats, so these choose at run time.
  [[nodiscard]] __device__ __forceinline__ uint4 narrow(const float (&values)[kPieceValues]) const {
    const AnyElement element(parameters.dtype);
    const auto pair = [&](int first) { return element.pack(values[first], values[first + 1]); };
    return {pair(0), pair(2), pair(4), pair(6)};
  }
  __device__ __forceinline__ void add_scaled(float (&sums)[kPieceValues], const uint4& piece,
                                             float scale) const {
    const std::uint32_t pairs[] = {piece.x, piece.y, piece.z, piece.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 values = AnyElement(parameters.dtype).unpack(pairs[i]);
      sums[2 * i] += scale * values.x;
      sums[2 * i + 1] += scale * values.y;
    }
  }

 private:
  /// Its barriers pass each thread's acquire on to the others.
  [[nodiscard]] __device__ __forceinline__ int first_missing(FlagRange flags) const {
    const int thread = ptx::thread_number();
    int flag = flags.begin + thread;
#pragma unroll 1
    while (flag < flags.end && observe(parameters.signals.flags[flag]) == shared.epoch)
      flag += kThreads;
    flag = __reduce_min_sync(~0U, smaller(flag, flags.end));
    if (thread % 32 == 0) shared.first_missing[thread / 32] = flag;
    __syncthreads();
    flag = __reduce_min_sync(~0U, shared.first_missing[thread % kWarps]);
    __syncthreads();
    return flag;
  }
};

}  // namespace tilepipe::kernels::portable
