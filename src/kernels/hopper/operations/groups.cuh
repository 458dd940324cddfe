// Grouped GEMM: independent products, each with tensor maps of its own.
#pragma once

#include "kernels/hopper/policies.cuh"

namespace tilepipe::kernels::hopper {

class GroupsOperation : public OperationDefaults {
 public:
  using Operands = GroupOperands;
  static constexpr OperationKind kKind = OperationKind::kGroups;
  static constexpr int kStages = 1;
  static constexpr bool kIsRagged = true;
  static constexpr bool kHasLayers = false;

  TILEPIPE_DEVICE explicit GroupsOperation(const Operands& operands) : operands_(operands) {}

  TILEPIPE_DEVICE Task task(const Block& block, int ticket) const {
    return tilepipe::task(block.schedule(), operands_.schedule, ticket, block.rank);
  }
  TILEPIPE_DEVICE Task guess_first_task(const Block& block) const {
    return task(block, block.worker());
  }

  TILEPIPE_DEVICE WeightSource weight_source(const Tile& tile) const {
    const bool transposed = operands_.schedule.problems[tile.work.weight].transposed;
    return {&maps(tile).weight, nullptr,
            transposed ? WeightLayout::kTransposed : WeightLayout::kPlain};
  }
  TILEPIPE_DEVICE TokenSource token_source(const Tile& tile) const {
    const int box_rows = operands_.input_box_rows[tile.work.weight];
    return {&maps(tile).input, box_rows, round_up(tile.work.rows, box_rows)};
  }

  TILEPIPE_DEVICE void prefetch_output_maps(const Tile& tile) const {
    ptx::prefetch_map(maps(tile).output);
  }
  TILEPIPE_DEVICE void store_chunk(const Tile& tile, int warpgroup, int chunk,
                                   std::uint32_t source) const {
    ptx::store_box(tile.chunk_box(maps(tile).output, warpgroup, chunk), source);
  }

 private:
  TILEPIPE_DEVICE const GroupMaps& maps(const Tile& tile) const {
    return operands_.maps[tile.work.weight];
  }

  const Operands& operands_;
};
static_assert(Operation<GroupsOperation>);

}  // namespace tilepipe::kernels::hopper
