// The role that loads what other tasks produce. It alone waits for a GEMM's input.
#pragma once

#include "kernels/hopper/reductions/addends.cuh"
#include "kernels/hopper/reductions/split_k.cuh"

namespace tilepipe::kernels::hopper {

/// One warp plays it, whose lanes poll 32 flags at a time.
template <typename Kernel>
class InputLoader {
 public:
  TILEPIPE_DEVICE explicit InputLoader(const Kernel& kernel)
      : block_(kernel.block),
        operation_(kernel.operation),
        format_(kernel.format),
        ring_(block_),
        policy_(ptx::cache_policy(/*evict_first=*/false)),
        has_stopped_waiting_(block_.skips_waits()) {}

  TILEPIPE_DEVICE void run() {
    const bool is_abandoned = !operation_.join_peers();
    TaskQueue queue(block_);
    for (;;) {
      const Assignment next = queue.take_as_warp();
      if (next.ticket == kNoTicket) return;
      if (next.task.kind != StageKind::kGemm) {
        block_.ask_for_ticket();
        continue;
      }
      if (is_abandoned) poison();  // Only during a task are the other blocks sure to be there.
      waited_ns_ = 0;
      const Tile tile(block_, next.task);
      const auto await = [&](FlagRange& flags, int needed, std::uint32_t* peer_flags = nullptr) {
        await_flags(tile, next.epoch, flags, needed, peer_flags);
      };
      if (operation_.gathers(next.task)) {
        block_.ask_for_ticket();
        ring_.stream(tile, 0, next.task.k_end, Operand{}, NoLoads{}, NoLoads{},
                     operation_.template gatherer<kInputSide>(tile, format_.token_scales(0)));
      } else {
        load_tokens(tile, next.epoch);
      }
      if constexpr (!Kernel::kConfig.is_ragged) {
        SplitK::load(tile, ring_, await);
#pragma unroll 1
        for (int addend = 0; addend < Addends::count(tile); ++addend)
          Addends::load(tile, ring_, operation_.await_addend(tile, addend, await), policy_);
      }
      if (TaskRecord* record = block_.record(next.ticket)) record->input_wait_ns = waited_ns_;
      __syncwarp();
    }
  }

 private:
  static constexpr int kShortTaskBlocks = 4;

  /// Moves `flags.begin` past what is published, waiting until it reaches `needed`. The flags are
  /// this launch's own, unless there are `peer_flags`.
  TILEPIPE_DEVICE void await_flags(const Tile& tile, std::uint32_t own_epoch, FlagRange& flags,
                                   int needed, std::uint32_t* peer_flags) {
    if (flags.begin >= needed) return;
    std::uint32_t* row = peer_flags != nullptr ? peer_flags : block_.parameters.signals.flags;
    const std::uint32_t epoch = peer_flags != nullptr ? operation_.peer_epoch() : own_epoch;
    const auto ready = [&] {
      for (;;) {
        const int flag = flags.begin + block_.lane;
        const bool is_published =
            flag < flags.end && observe<Kernel::Operation::kScope>(row[flag]) == epoch;
        __syncwarp();
        const int leading = __clz(__brev(~__ballot_sync(~0U, is_published)));
        flags.begin += leading;
        if (flags.begin >= needed) return true;
        if (leading < 32) return false;
      }
    };
    if (!has_stopped_waiting_) {
      const bool is_traced = block_.record(0) != nullptr;
      const std::uint64_t start_ns = is_traced ? now_ns() : 0;
      const WaitResult result = await(operation_.deadline(block_, own_epoch), ready,
                                      [](bool decision) { return __any_sync(~0U, decision) != 0; });
      if (__any_sync(~0U, result != WaitResult::kReady)) {
        if (result == WaitResult::kTimedOut) {
          if (peer_flags != nullptr) {
            operation_.report_peer(tile, peer_flags, flags.begin);
          } else {
            block_.parameters.report(tile.work, flags.begin, epoch);
          }
        }
        __syncwarp();
        poison();
      }
      if (is_traced) waited_ns_ += now_ns() - start_ns;
    }
    flags.begin = ptx::uniform(has_stopped_waiting_ ? flags.end : flags.begin);
    __syncwarp();  // Passes each lane's acquire on to the lane that loads.
    ptx::fence_global_for_tma();
  }

  /// The loads go on, on whatever memory holds, so that every role drains as usual.
  TILEPIPE_DEVICE void poison() {
    // The other blocks of the cluster may be about to receive those loads too.
    const bool is_rank = block_.lane < block_.schedule().cluster_size;
    ptx::store_in(block_.lane, &block_.shared.poisoned, 1, is_rank);
    __syncwarp();
    has_stopped_waiting_ = true;
  }

  /// Takes each K slice as soon as the tiles under it are published.
  TILEPIPE_DEVICE void load_tokens(const Tile& tile, std::uint32_t epoch) {
    constexpr KernelConfig kConfig = Kernel::kConfig;
    const Task& work = tile.work;
    const int depth = tile.stage.plan.slot_depth;
    const TokenSource source = operation_.token_source(tile);
    const CUtensorMap* map = ptx::pinned(source.map);
    const Operand tokens{0, source.rows * kConfig.token_row_bytes, work.token_sharers, policy_};
    const int first_token = tile.first_token();
    const auto boxes = [&](int k, auto use) {
      constexpr int kAlongK = kConfig.token_row_bytes / kBlockRowBytes;
#pragma unroll
      for (int part = 0; part < kAlongK; ++part) {
        const int offset = part * block_.schedule().token_box_rows * kBlockRowBytes;
        const int column = k * kConfig.block_k + part * (kConfig.block_k / kAlongK);
        use(offset, ptx::Box{map, column, first_token});
        if (!kConfig.is_ragged) continue;
#pragma unroll 1
        for (int row = source.box_rows; row < source.rows; row += source.box_rows) {
          use(offset + row * kBlockRowBytes, ptx::Box{map, column, first_token + row});
        }
      }
    };

    std::uint32_t* peer_flags = operation_.peer_flags(tile);
    FlagRange flags = operation_.flags_under(tile, work.k_begin, work.k_end);
    // The draw would otherwise follow the look at the flags, and both outlast a short expert's
    // tile.
    const bool asks_first = kConfig.is_ragged && work.k_end <= kShortTaskBlocks;
    block_.ask_for_ticket(asks_first);
    for (int k = work.k_begin; k < work.k_end;) {
      int k_ready = work.k_end;
      if (flags.begin < flags.end) {
        const int needed = operation_.flags_under(tile, k, smaller(k + depth, work.k_end)).end;
        await_flags(tile, epoch, flags, needed, peer_flags);
      }
      if (flags.begin < flags.end)
        k_ready = k + ((operation_.blocks_before(tile, flags.begin) - k) & -depth);
      // A short task's weights are all requested long before its input comes. A block that drew
      // again then would line up tasks for itself which others could run side by side.
      block_.ask_for_ticket(k == work.k_begin && !asks_first);
      ring_.stream(tile, k, k_ready, tokens, boxes, NoLoads{}, format_.token_scale_loads(tile));
      k = k_ready;
    }
  }

  const Block& block_;
  typename Kernel::Operation operation_;
  const typename Kernel::Format& format_;
  RingWriter<kInputSide> ring_;
  std::uint64_t policy_;
  bool has_stopped_waiting_;
  std::uint64_t waited_ns_ = 0;
};

}  // namespace tilepipe::kernels::hopper
