// The role that loads what other tasks produce. It alone waits for a GEMM's input.
#pragma once

#include "kernels/chain/gather.cuh"
#include "kernels/chain/ring.cuh"
#include "kernels/chain/scale_loaders.cuh"
#include "kernels/ptx/tma.cuh"

namespace tilepipe::kernels {

/// The loads of one K block of a task's tokens.
struct TokenBoxes {
  const CUtensorMap* map;
  int box_rows;
  int rows;  ///< Of all boxes.
};

/// Boxes should end where the tensor does: TMA takes longer to make up a row past its end than to
/// load a real one. The slot's other rows keep whatever they held, and are never stored.
__device__ __forceinline__ TokenBoxes token_boxes(const Block& block, const Task& work) {
  const int whole_rows = block.schedule().token_box_rows;
  if (block.form == Form::kGroups) {
    const int box_rows = block.groups->input_box_rows[work.weight];
    return {&block.groups->maps[work.weight].input, box_rows, round_up(work.rows, box_rows)};
  }
  const StageMaps& maps = block.maps[work.stage];
  if (block.form == Form::kChain)
    return {work.rows < whole_rows ? &maps.input_tail : &maps.input, work.rows, work.rows};
  const int rows = round_up(work.rows, kFewRows);
  if (rows <= kWarpgroupRows && rows < whole_rows)
    return {&block.experts->few_inputs, kFewRows, rows};
  return {&maps.input, whole_rows, whole_rows};
}

/// One warp plays it, whose lanes poll 32 flags at a time.
class InputLoader {
 public:
  __device__ __forceinline__ explicit InputLoader(const Block& block)
      : block_(block),
        ring_(block),
        policy_(ptx::cache_policy(/*evict_first=*/false)),
        has_stopped_waiting_(block.instrumented && block.parameters.probe.skip_waits) {}

  __device__ __forceinline__ void run() {
    bool is_abandoned = false;
    if (block_.is_linked()) {
      // Earlier launches wrote both. If this one gives up meanwhile, its waits see that.
      link_epoch_ = ptx::uniform(__ldcg(&block_.links->header->epoch));
      is_abandoned = ptx::uniform(__ldcg(&block_.links->header->abandoned)) == link_epoch_;
    }
    Mailbox mailbox(block_);
    for (;;) {
      const Assignment next = mailbox.take_as_warp(block_.lane);
      if (next.ticket == kNoTicket) return;
      if (block_.combines(next.task) || block_.normalizes(next.task)) {
        allow_next_draw();
        continue;
      }
      if (is_abandoned) poison();  // Only during a task is the other block sure to be there.
      waited_ns_ = 0;
      if (gathers(block_, next.task)) {
        allow_next_draw();
        gather_tokens(next.task);
      } else {
        load_tokens(next);
      }
      if (next.task.is_finisher && next.task.split > 0) load_partials(next);
#pragma unroll 1
      for (int addend = 0; addend < block_.addend_count(next.task); ++addend) {
        load_addend(next, addend);
      }
      if (TaskRecord* record = block_.record(next.ticket)) record->input_wait_ns = waited_ns_;
      __syncwarp();
    }
  }

 private:
  /// A short task's weights are all requested long before its input comes. A block that drew again
  /// then would line up tasks for itself which others could run side by side.
  __device__ __forceinline__ void allow_next_draw(bool is_due = true) const {
    if (is_due && block_.lane == 0) block_.shared.ticket_wanted.arrive_in(0);
    __syncwarp();
  }

  /// Moves `flags.begin` past what is published, waiting until it reaches `needed`. The flags are
  /// this launch's own, or else those of `link_row`.
  __device__ __forceinline__ void await_flags(const Assignment& next, FlagRange& flags, int needed,
                                              std::uint32_t* link_row = nullptr) {
    if (flags.begin >= needed) return;
    const ChainParameters& parameters = block_.parameters;
    const bool is_link = block_.links != nullptr && link_row != nullptr;
    std::uint32_t* row = is_link ? link_row : parameters.signals.flags;
    const auto seen_at = [&](int flag) {
      return block_.links != nullptr ? observe<Scope::kSystem>(row[flag]) : observe(row[flag]);
    };
    const std::uint32_t epoch = is_link ? link_epoch_ : next.epoch;
    const auto ready = [&] {
      for (;;) {
        const int flag = flags.begin + block_.lane;
        const bool is_published = flag < flags.end && seen_at(flag) == epoch;
        __syncwarp();
        const int leading = __clz(__brev(~__ballot_sync(~0U, is_published)));
        flags.begin += leading;
        if (flags.begin >= needed) return true;
        if (leading < 32) return false;
      }
    };
    if (!has_stopped_waiting_) {
      const std::uint64_t start_ns = block_.instrumented ? now_ns() : 0;

      const WaitResult result = await(deadline(next), ready,
                                      [](bool decision) { return __any_sync(~0U, decision) != 0; });
      if (__any_sync(~0U, result != WaitResult::kReady)) {
        if (result == WaitResult::kTimedOut) {
          report(next.task, is_link, flags.begin, epoch, seen_at(flags.begin));
        }
        __syncwarp();
        poison();
      }
      if (block_.instrumented) waited_ns_ += now_ns() - start_ns;
    }
    flags.begin = ptx::uniform(has_stopped_waiting_ ? flags.end : flags.begin);
    __syncwarp();  // Passes each lane's acquire on to the lane that loads.
    ptx::fence_global_for_tma();
  }

  __device__ __forceinline__ void report(const Task& work, bool is_link, int flag,
                                         std::uint32_t epoch, std::uint32_t seen) const {
    MissedDeadline& record = *block_.parameters.missed_deadline;
    if (is_link) return record_link_miss(record, block_.links->device, work, flag, epoch, seen);
    record_miss(record, block_.schedule(), work, flag, epoch, seen);
  }

  /// All launches of a parallel call give up together.
  [[nodiscard]] __device__ __forceinline__ Deadline deadline(const Assignment& next) const {
    const ChainParameters& parameters = block_.parameters;
    if (block_.is_linked())
      return {parameters.timeout_ns, &block_.links->header->abandoned, link_epoch_};
    return {parameters.timeout_ns, &parameters.signals.header->abandoned, next.epoch};
  }

  /// The loads go on, on whatever memory holds, so that every role drains as usual.
  __device__ __forceinline__ void poison() {
    // The other block of a pair may be about to receive those loads too.
    if (block_.lane < block_.schedule().cluster_size) {
      ptx::store_in(block_.lane, &block_.shared.poisoned, 1);
    }
    __syncwarp();
    has_stopped_waiting_ = true;
  }

  __device__ __forceinline__ void gather_tokens(const Task& work) {
    ring_.stream(
        work, 0, work.k_end, Operand{}, [](int, auto) {}, [](int) {},
        Gatherer<kInputSide>(block_, work));
  }

  /// Takes each K slice as soon as the tiles under it are published.
  __device__ __forceinline__ void load_tokens(const Assignment& next) {
    const Task& work = next.task;
    const Schedule& schedule = block_.schedule();
    const int depth = block_.stage(work).plan.slot_depth;
    const TokenBoxes source = token_boxes(block_, work);
    const Operand tokens{0, source.rows * token_row_bytes(block_.precision), work.token_partner,
                         policy_};
    const int first_token = block_.first_token(work);
    const int step = block_k(block_.precision);
    const auto boxes = [&](int k, auto use) {
#pragma unroll
      for (int half = 0; half < token_row_bytes(block_.precision) / kBlockRowBytes; ++half) {
        const int offset = half * schedule.token_box_rows * kBlockRowBytes;
        const int column = k * step + half * kBlockK;
        use(offset, ptx::Box{source.map, column, first_token});
        if (block_.form == Form::kChain) continue;
#pragma unroll 1
        for (int row = source.box_rows; row < source.rows; row += source.box_rows) {
          use(offset + row * kBlockRowBytes, ptx::Box{source.map, column, first_token + row});
        }
      }
    };

    const int link_flags_per_block = step / kLinkColumns;
    const bool has_inlet = block_.links != nullptr && block_.links->stages[work.stage].has_inlet;
    std::uint32_t* link_row =
        has_inlet ? block_.links->stages[work.stage].input_flags.row(work.row_tile) : nullptr;
    // Every K block needs all of the norm's flags, so none is left after the first wait.
    const bool has_norm =
        block_.form == Form::kChain && work.stage == 0 && block_.parameters.norm.task_count > 0;
    const auto flags_under = [&](int k_begin, int k_end) {
      if (has_norm) return norm_flags(schedule, block_.parameters.norm, work);
      if (!has_inlet) return input_flags(schedule, work, k_begin, k_end);
      if (link_row == nullptr || work.rows == 0) return FlagRange{0, 0};
      return FlagRange{
          k_begin * link_flags_per_block,
          smaller(k_end * link_flags_per_block, block_.links->stages[work.stage].input_flag_count)};
    };

    FlagRange flags = flags_under(work.k_begin, work.k_end);
    for (int k = work.k_begin; k < work.k_end;) {
      int k_ready = work.k_end;
      if (flags.begin < flags.end) {
        await_flags(next, flags, flags_under(k, smaller(k + depth, work.k_end)).end, link_row);
      }
      if (flags.begin < flags.end) {
        const int blocks = has_inlet ? flags.begin / link_flags_per_block
                                     : blocks_before_flag(schedule, work, flags.begin);
        k_ready = k + ((blocks - k) & -depth);
      }
      allow_next_draw(k == work.k_begin);
      ring_.stream(
          work, k, k_ready, tokens, boxes, [](int) {}, TokenScaleLoader(block_, work));
      k = k_ready;
    }
  }

  __device__ __forceinline__ void load_partials(const Assignment& next) {
    const Task& work = next.task;
    const Schedule& schedule = block_.schedule();
    const int slot_bytes = partial_slot_bytes(block_);
    const int piece_bytes = slot_bytes / kChunkColumns * block_.stage(work).product_width;
    FlagRange flags = addend_flags(schedule, work);
    const int first_flag = flags.begin;
#pragma unroll 1
    for (int split = 0; split < work.split; ++split) {
      await_flags(next, flags, smaller(first_flag + split + 1, flags.end));
      const float* piece = block_.parameters.partials + partial_offset(schedule, work, split);
#pragma unroll 1
      for (int done = 0; done < piece_bytes; done += slot_bytes) {
        const int bytes = work.has_tile ? smaller(piece_bytes - done, slot_bytes) : 0;
        ring_.fill(slot_bytes, bytes, [&](std::uint32_t target, ptx::Barrier& filled) {
          ptx::load_bytes(target, piece + done / sizeof(float), bytes, filled);
        });
      }
    }
  }

  __device__ __forceinline__ void load_addend(const Assignment& next, int addend) {
    const Task& work = next.task;
    const CUtensorMap& map =
        block_.is_linked() ? block_.links->addend_maps[addend] : *block_.residual_map;
    if (block_.is_linked() && work.has_tile &&
        block_.links->addend_flags[addend].first != nullptr) {
      FlagRange flags = link_blocks(block_.schedule(), work);
      await_flags(next, flags, flags.end, block_.links->addend_flags[addend].row(work.row_tile));
    }
    const Chunks& chunks = block_.operands(work).chunks;
    const int warpgroups = block_.warpgroups(work);
#pragma unroll 1
    for (int chunk = 0; chunk < chunks.count; ++chunk) {
      ring_.fill(addend_slot_bytes(chunks), warpgroups * chunks.bytes,
                 [&](std::uint32_t target, ptx::Barrier& filled) {
#pragma unroll 1
                   for (int group = 0; group < warpgroups; ++group) {
                     ptx::load_box(target + group * chunks.bytes,
                                   block_.chunk_box(map, work, group, chunk), filled, policy_);
                   }
                 });
    }
  }

  const Block& block_;
  RingWriter<kInputSide> ring_;
  std::uint64_t policy_;
  bool has_stopped_waiting_;
  std::uint32_t link_epoch_ = 0;
  std::uint64_t waited_ns_ = 0;
};

}  // namespace tilepipe::kernels
