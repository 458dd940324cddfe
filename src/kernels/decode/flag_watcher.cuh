// The kernel's only waits on global memory.
#pragma once

#include <climits>

#include "kernels/decode/block.cuh"

namespace tilepipe::kernels::decode {

/// For one warp, whose lanes poll 128 flags at a time.
template <typename Block>
class FlagWatcher {
 public:
  TILEPIPE_DEVICE explicit FlagWatcher(const Block& block)
      : block_(block), has_stopped_waiting_(block.parameters.probe.skip_waits) {}

  /// Waits for the first `needed` columns of stage `number`, and returns how many are there, or
  /// INT_MAX for all.
  TILEPIPE_DEVICE int await_columns(const Assignment& next, int number, int needed) {
    const FlagRange range = flags_of<Block::kHasExperts>(
        block_.schedule(), Block::kHasExperts ? ptx::uniform(block_.shared.active.count) : 0,
        number);
    const int end = range.end;
    // Without experts, a later task reads the same stage or a later one.
    if (Block::kHasExperts && number >= 0 && number != watched_) {
      watched_ = number;
      published_ = range.begin;
    }
    if (published_ >= end || has_stopped_waiting_) return INT_MAX;
    published_ = max(published_, range.begin);
    const DecodeStageSchedule source = block_.schedule().stages[number];
    const auto columns = [&] {
      return published_ < end ? columns_before(source, published_) : INT_MAX;
    };
    const Parameters& parameters = block_.parameters;
    std::uint32_t* flags = parameters.signals.flags;
    const auto ready = [&] {
      // The slot's capacity is a multiple of four.
      const int own = (published_ & ~3) + 4 * block_.lane;
      int missing = own;
      if (own < end) {
        const uint4 seen = ptx::observe_four(flags + own);
        const auto lacks = [&](std::uint32_t value, int i) {
          return value != next.epoch && own + i >= published_;
        };
        missing = lacks(seen.x, 0)   ? own
                  : lacks(seen.y, 1) ? own + 1
                  : lacks(seen.z, 2) ? own + 2
                  : lacks(seen.w, 3) ? own + 3
                                     : INT_MAX;
      }
      published_ = min(__reduce_min_sync(~0U, missing), min((published_ & ~3) + 4 * 32, end));
      return columns() >= needed;
    };
    const std::uint64_t start_ns = parameters.probe.records != nullptr ? now_ns() : 0;
    const WaitResult result =
        await({parameters.timeout_ns, &parameters.signals.header->abandoned, next.epoch}, ready,
              [](bool decision) { return __any_sync(~0U, decision) != 0; });
    if (__any_sync(~0U, result != WaitResult::kReady)) [[unlikely]] {
      if (result == WaitResult::kTimedOut) {
        record_miss(*parameters.missed_deadline, parameters.schedule, next.task, published_,
                    next.epoch, observe(flags[published_]));
      }
      // The loads go on, on whatever memory holds, so that every role drains as usual.
      block_.shared.poisoned = 1;
      has_stopped_waiting_ = true;
    }
    __syncwarp();  // Passes each lane's acquire on to the lane that loads.
    ptx::fence_global_for_tma();
    if (parameters.probe.records != nullptr) waited_ns_ += now_ns() - start_ns;
    return has_stopped_waiting_ ? INT_MAX : columns();
  }

  /// Since the last call, if the launch is traced.
  TILEPIPE_DEVICE std::uint64_t take_waited_ns() {
    const std::uint64_t waited_ns = waited_ns_;
    waited_ns_ = 0;
    return waited_ns;
  }

 private:
  const Block& block_;
  int watched_ = -1;
  int published_ = 0;
  bool has_stopped_waiting_;
  std::uint64_t waited_ns_ = 0;
};

}  // namespace tilepipe::kernels::decode
