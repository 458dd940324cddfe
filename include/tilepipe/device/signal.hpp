// Publish and await, for kernels and for host threads. Everything that waits goes through here.
//
// A signal is a 32-bit flag. A call publishes it by storing its own epoch, a number that no recent
// call has used, so flags need no reset between calls.
#pragma once

#include <cstdint>

#include "tilepipe/device/host_device.hpp"

#ifndef __CUDA_ARCH__
#include <atomic>
#include <chrono>
#include <thread>
#endif

namespace tilepipe {

/// Who must see the data: threads of this GPU, or also peers, other processes and the host.
enum class Scope : std::uint8_t { kGpu, kSystem };

/// Release: whoever sees the epoch also sees all writes that happened before this. A TMA store
/// counts only once its group has been waited for in full.
template <Scope kScope = Scope::kGpu>
TILEPIPE_HOST_DEVICE void publish(std::uint32_t& flag, std::uint32_t epoch) {
#ifdef __CUDA_ARCH__
  if constexpr (kScope == Scope::kGpu) {
    asm volatile("st.release.gpu.u32 [%0], %1;" ::"l"(&flag), "r"(epoch) : "memory");
  } else {
    asm volatile("st.release.sys.u32 [%0], %1;" ::"l"(&flag), "r"(epoch) : "memory");
  }
#else
  std::atomic_ref(flag).store(epoch, std::memory_order_release);
#endif
}

/// Publishing in two parts, so that one fence serves many flags: fence once, then mark each.
template <Scope kScope = Scope::kGpu>
TILEPIPE_HOST_DEVICE void fence_before_marks() {
#ifdef __CUDA_ARCH__
  if constexpr (kScope == Scope::kGpu) {
    asm volatile("fence.acq_rel.gpu;" ::: "memory");
  } else {
    asm volatile("fence.acq_rel.sys;" ::: "memory");
  }
#endif
}

template <Scope kScope = Scope::kGpu>
TILEPIPE_HOST_DEVICE void mark(std::uint32_t& flag, std::uint32_t epoch) {
#ifdef __CUDA_ARCH__
  if constexpr (kScope == Scope::kGpu) {
    asm volatile("st.relaxed.gpu.u32 [%0], %1;" ::"l"(&flag), "r"(epoch) : "memory");
  } else {
    asm volatile("st.relaxed.sys.u32 [%0], %1;" ::"l"(&flag), "r"(epoch) : "memory");
  }
#else
  publish(flag, epoch);  // ThreadSanitizer does not follow fences.
#endif
}

/// Acquire. A TMA load of the published data needs a proxy fence after this.
template <Scope kScope = Scope::kGpu>
TILEPIPE_HOST_DEVICE std::uint32_t observe(std::uint32_t& flag) {
#ifdef __CUDA_ARCH__
  std::uint32_t seen;
  if constexpr (kScope == Scope::kGpu) {
    asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(seen) : "l"(&flag) : "memory");
  } else {
    asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(seen) : "l"(&flag) : "memory");
  }
  return seen;
#else
  return std::atomic_ref(flag).load(std::memory_order_acquire);
#endif
}

TILEPIPE_HOST_DEVICE std::uint64_t now_ns() {
#ifdef __CUDA_ARCH__
  std::uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
#else
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
#endif
}

/// What bounds a wait. Once one wait of a call gives up, `abandoned` ends all its others.
struct Deadline {
  std::uint64_t timeout_ns;
  std::uint32_t* abandoned;
  std::uint32_t epoch;
};

/// One thread of a call at most gets kTimedOut, so it alone reports.
enum class WaitResult : std::uint8_t { kReady, kTimedOut, kAbandoned };

/// Ends the call's other waits.
TILEPIPE_HOST_DEVICE WaitResult give_up(const Deadline& deadline) {
#ifdef __CUDA_ARCH__
  const std::uint32_t before = atomicExch(deadline.abandoned, deadline.epoch);
#else
  const std::uint32_t before = std::atomic_ref(*deadline.abandoned).exchange(deadline.epoch);
#endif
  return before == deadline.epoch ? WaitResult::kAbandoned : WaitResult::kTimedOut;
}

/// Times a wait in slices. A gap between two looks ends one slice at most, so a thread that was
/// suspended or preempted loses next to none of its timeout.
class WaitClock {
 public:
  TILEPIPE_HOST_DEVICE bool has_expired(std::uint64_t timeout_ns) {
    const std::uint64_t time_ns = now_ns();
    if (time_ns - slice_start_ns_ <= timeout_ns / kSlices) return false;
    slice_start_ns_ = time_ns;
    return ++slices_ >= kSlices;
  }

 private:
  static constexpr std::uint32_t kSlices = 32;

  std::uint64_t slice_start_ns_ = now_ns();
  std::uint32_t slices_ = 0;
};

/// Polls `ready()`, which must acquire what it tests, until it holds or the deadline ends the wait.
/// `agree(bool)` makes a decision common to threads that wait together, such as a warp's lanes.
template <typename Ready, typename Agree>
TILEPIPE_HOST_DEVICE WaitResult await(const Deadline& deadline, Ready ready, Agree agree) {
  if (ready()) return WaitResult::kReady;
  WaitClock clock;
  for (std::uint32_t polls = 1;; ++polls) {
#ifndef __CUDA_ARCH__
    // A rank may be minutes late, which is no reason to keep a core busy.
    constexpr std::uint32_t kEagerPolls = 1 << 14;
    if (polls > kEagerPolls) std::this_thread::sleep_for(std::chrono::microseconds(50));
    std::this_thread::yield();
#endif
    if (ready()) return WaitResult::kReady;
#ifdef __CUDA_ARCH__
    // Looking at the deadline costs a second trip to memory, so most polls skip it.
    constexpr std::uint32_t kPollsPerLook = 64;
    if (polls % kPollsPerLook != 0) continue;
#endif
    if (agree(observe(*deadline.abandoned) == deadline.epoch)) return WaitResult::kAbandoned;
    if (agree(clock.has_expired(deadline.timeout_ns))) return give_up(deadline);
  }
}

/// One thread waits for one flag.
template <Scope kScope = Scope::kGpu>
TILEPIPE_HOST_DEVICE WaitResult await(const Deadline& deadline, std::uint32_t& flag) {
  return await(
      deadline, [&] { return observe<kScope>(flag) == deadline.epoch; },
      [](bool decision) { return decision; });
}

}  // namespace tilepipe
