// A chain of layers on one device, after a row pass if it has a norm or quantised activations.
#pragma once

#include "kernels/common/row_pass.cuh"
#include "kernels/hopper/policies.cuh"

namespace tilepipe::kernels::hopper {

class ChainOperation : public OperationDefaults {
 public:
  using Operands = ChainOperands;
  static constexpr OperationKind kKind = OperationKind::kChain;
  static constexpr int kStages = kShortChain;

  template <int kCount>
  TILEPIPE_DEVICE explicit ChainOperation(const TensorMaps<kCount>& maps)
      : gate_(maps.gate), residual_(maps.residual), maps_(maps.stages) {}

  TILEPIPE_DEVICE Task task(const Block& block, int ticket) const {
    return tilepipe::task(block.schedule(), block.parameters.norm, ticket, block.rank);
  }
  TILEPIPE_DEVICE Task guess_first_task(const Block& block) const {
    return task(block, block.parameters.norm.ticket_count + block.worker());
  }

  TILEPIPE_DEVICE void prefetch_load_maps(const Block& block) const {
    const Schedule& schedule = block.schedule();
    if (block.lane >= schedule.stage_count) return;
    const StageMaps& maps = maps_[block.lane];
    if (schedule.tokens >= schedule.token_box_rows) ptx::prefetch_map(maps.input);
    if (schedule.tokens < schedule.row_tiles * schedule.token_box_rows)
      ptx::prefetch_map(maps.input_tail);
    ptx::prefetch_map(maps.weight);
  }
  TILEPIPE_DEVICE WeightSource weight_source(const Tile& tile) const {
    return {&maps_[tile.work.stage].weight, &gate_, tile.operands.weight_layout};
  }
  TILEPIPE_DEVICE TokenSource token_source(const Tile& tile) const {
    const StageMaps& maps = maps_[tile.work.stage];
    const int rows = tile.work.rows;
    return {rows < tile.block.schedule().token_box_rows ? &maps.input_tail : &maps.input, rows,
            rows};
  }

  /// Every K block needs all of the row pass's flags, so none is left after the first wait.
  TILEPIPE_DEVICE FlagRange flags_under(const Tile& tile, int k_begin, int k_end) const {
    if (!follows_row_pass(tile)) return OperationDefaults::flags_under(tile, k_begin, k_end);
    return norm_flags(tile.block.schedule(), tile.block.parameters.norm, tile.work);
  }
  /// Returns the addend's map once the tile's part of it is there.
  TILEPIPE_DEVICE const CUtensorMap& await_addend(const Tile&, int /*addend*/,
                                                  auto /*await*/) const {
    return residual_;
  }

  /// Only the math warps take part, so the weight loader moves on and fills the ring meanwhile.
  template <KernelConfig kConfig, typename Element>
  TILEPIPE_DEVICE Assignment run_first_stages(const Block& block, TaskQueue& queue, Element element,
                                              int warp) const {
    static_assert(kRowPassWarps == kMathWarps);
    const NormSchedule& norm = block.parameters.norm;
    for (;;) {
      const Assignment next = queue.take_as_warp();
      if (next.task.kind != StageKind::kRowPass) return next;
      if (!next.task.has_tile) continue;
      RowPass<Element, kConfig.quantizes_activations>(element, norm.operands,
                                                      next.task.row_tile << norm.row_shift,
                                                      norm.row_shift, warp, block.lane)
          .run(block.shared.norm_totals);
      ptx::sync_warps<kMathWarps>();
      if (warp == 0 && block.lane == 0 && !block.drops(next.ticket)) {
        const int flag = norm_flag(block.schedule(), next.task.row_tile);
        publish(block.parameters.signals.flags[flag], next.epoch);
      }
      __syncwarp();
    }
  }

  /// A tile may end in a narrower chunk.
  TILEPIPE_DEVICE void prefetch_output_maps(const Tile& tile) const {
    const Chunks& chunks = tile.operands.chunks;
    if (chunks.whole_count > 0) ptx::prefetch_map(maps_[tile.work.stage].output);
    if (chunks.whole_count < chunks.count) ptx::prefetch_map(maps_[tile.work.stage].output_tail);
  }
  TILEPIPE_DEVICE void store_chunk(const Tile& tile, int warpgroup, int chunk,
                                   std::uint32_t source) const {
    const StageMaps& maps = maps_[tile.work.stage];
    const bool is_whole = chunk < tile.operands.chunks.whole_count;
    ptx::store_box(tile.chunk_box(is_whole ? maps.output : maps.output_tail, warpgroup, chunk),
                   source);
  }

 protected:
  static TILEPIPE_DEVICE bool follows_row_pass(const Tile& tile) {
    return tile.work.stage == 0 && tile.block.parameters.norm.task_count > 0;
  }

 private:
  const CUtensorMap& gate_;
  const CUtensorMap& residual_;
  const StageMaps* maps_;
};
static_assert(Operation<ChainOperation>);

}  // namespace tilepipe::kernels::hopper
