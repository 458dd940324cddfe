// The role that loads what other tasks produce.
#pragma once

#include <climits>

#include "kernels/decode/flag_watcher.cuh"

namespace tilepipe::kernels::decode {

/// One warp plays it.
template <typename Block>
class InputLoader {
 public:
  TILEPIPE_DEVICE explicit InputLoader(const Block& block) : block_(block), flags_(block) {}

  TILEPIPE_DEVICE void run() {
    block_.for_each_task([&](const Assignment& next) {
      load_task(next);
      const std::uint64_t waited_ns = flags_.take_waited_ns();
      if (TaskRecord* record = block_.record(next.ticket)) record->input_wait_ns = waited_ns;
    });
  }

 private:
  using Shared = typename Block::Shared;

  /// Takes each step as soon as the tiles under it are published, and then waits for the rest. A
  /// lone warp pays hundreds of cycles for a round of this loop, so each lane looks after one of
  /// the next steps, and a round loads all that it can.
  TILEPIPE_DEVICE void load_task(const Assignment& next) {
    Shared& shared = block_.shared;
    const DecodeSchedule& schedule = block_.schedule();
    const Task& work = next.task;
    const CUtensorMap* map =
        &block_.parameters.maps[block_.parameters.stages[work.stage].maps].input;
    if (work.k_end > 0) {
      ptx::prefetch_map(*map);
      if (ring_.start_task(schedule.stages[work.stage])) (slot_ - 1).wait(shared.step_released);
    }
    if constexpr (Block::kHasExperts)
      flags_.await_columns(next, schedule.stages[work.stage].second_source, INT_MAX);
    const int lane = block_.lane;
    const int depth = ring_.depth();
    bool has_seen_all = false;
    // Steps from `step` on that have room, and whose barriers expect their bytes.
    int armed = 0;
#pragma unroll 1
    for (int step = 0; step < work.k_end || !has_seen_all;) {
      if (armed == 0 && step < work.k_end) (slot_ - depth).wait(shared.step_released);
      const auto own_slot = slot_ + min(lane, depth - 1);
      const bool has_room = (own_slot - depth).has_passed(shared.step_released);
      const int with_room = leading_lanes(has_room && lane < min(depth, work.k_end - step));
      if (lane >= armed && lane < with_room) {
        shared.inputs_filled[own_slot.place].arrive_expecting(ring_.boxes() * schedule.tokens *
                                                              kBlockRowBytes);
      }
      armed = with_room;
      const int own_end =
          lane < armed ? step_end<Block::kHasExperts>(schedule, work, step + lane) : INT_MAX;

      const int columns =
          flags_.await_columns(next, schedule.stages[work.stage].source, ptx::uniform(own_end));
      shared.input_seen[next.slot.place].arrive_if(columns == INT_MAX && !has_seen_all &&
                                                   lane == 0);
      has_seen_all = columns == INT_MAX;
      const int count = leading_lanes(lane < armed && own_end <= columns);
      if (count > 0 && ptx::elect_one()) load_steps(map, work, step, count);
      __syncwarp();
      slot_ = slot_ + count;
      ring_.advance(count);
      step += count;
      armed -= count;
    }
  }

  static TILEPIPE_DEVICE int leading_lanes(bool holds) {
    return __ffs(~__ballot_sync(~0U, holds)) - 1;
  }

  TILEPIPE_DEVICE void load_steps(const CUtensorMap* map, const Task& work, int step,
                                  int count) const {
    const auto load_as = [&]<int kBoxes>() {
      auto slot = slot_;
      auto ring = ring_;
#pragma unroll 1
      do {
        const std::uint32_t target = ptx::shared_address(block_.shared.boxes) + ring.offset();
        const StepPlace place = block_.place_of(work, step++);
#pragma unroll
        for (int i = 0; i < kBoxes; ++i) {
          ptx::load_box(target + i * Shared::kBoxBytes,
                        Block::box(map, place.column + i * kBoxColumns, 0, place.input_slot),
                        block_.shared.inputs_filled[slot.place], policy_);
        }
        slot = slot + 1;
        ring.advance();
      } while (--count > 0);
    };
    ring_.boxes() == 2   ? load_as.template operator()<2>()
    : ring_.boxes() == 1 ? load_as.template operator()<1>()
                         : load_as.template operator()<4>();
  }

  const Block& block_;
  const std::uint64_t policy_ = ptx::cache_policy(/*evict_first=*/false);
  typename Block::StepCursor slot_;
  InputRing<Shared> ring_;
  FlagWatcher<Block> flags_;
};

}  // namespace tilepipe::kernels::decode
