// One thread block's shared memory, its current task, and the way in which it waits for others.
#pragma once

#include "kernels/common/element.cuh"
#include "kernels/portable/parameters.hpp"
#include "kernels/ptx/launch_control.cuh"

namespace tilepipe::kernels::portable {

inline constexpr int kWarps = kThreads / 32;
/// The main loop's ring, and after it the epilogue's accumulators and residual.
inline constexpr int kBufferBytes = 98 * 1024;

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

  TILEPIPE_DEVICE const Schedule& schedule() const { return parameters.schedule; }
  TILEPIPE_DEVICE std::uint32_t buffer_address() const {
    return ptx::shared_address(shared.buffer);
  }
  TILEPIPE_DEVICE AnyElement element() const { return AnyElement(parameters.dtype); }

  /// Where the tracer wants the task's times. It is null in all threads but the first.
  TILEPIPE_DEVICE TaskRecord* record() const {
    if (parameters.probe.records == nullptr || ptx::thread_number() != 0) return nullptr;
    return parameters.probe.records + shared.ticket * schedule().cluster_size + shared.rank;
  }
  TILEPIPE_DEVICE void mark(std::uint64_t TaskRecord::*time) const {
    if (TaskRecord* target = record()) target->*time = now_ns();
  }

  /// Waits until the flags before `needed` are published, and returns the first one that is not.
  TILEPIPE_DEVICE int await_flags(FlagRange flags, int needed) {
    if (is_poisoned || parameters.probe.skip_waits) return flags.end;
    TaskRecord* times = record();
    if (times != nullptr) times->input_wait_ns -= now_ns();
    const WaitResult result = await(
        parameters.deadline(shared.epoch),
        [&] { return (flags.begin = first_missing(flags)) >= needed; },
        [](bool decision) { return __syncthreads_or(decision) != 0; });
    if (times != nullptr) times->input_wait_ns += now_ns();
    if (result == WaitResult::kTimedOut) parameters.report(shared.task, flags.begin, shared.epoch);
    is_poisoned = result != WaitResult::kReady;
    return is_poisoned ? flags.end : flags.begin;
  }

 private:
  /// Its barriers pass each thread's acquire on to the others.
  TILEPIPE_DEVICE int first_missing(FlagRange flags) const {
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
