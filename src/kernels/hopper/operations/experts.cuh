// The experts' two layers on the tokens sorted by expert, and then each token's weighted sum.
#pragma once

#include "kernels/common/combine.cuh"
#include "kernels/hopper/operations/gather.cuh"
#include "kernels/hopper/policies.cuh"

namespace tilepipe::kernels::hopper {

class ExpertsOperation : public OperationDefaults {
 public:
  using Operands = ExpertOperands;
  static constexpr OperationKind kKind = OperationKind::kExperts;
  static constexpr int kStages = kShortChain;
  static constexpr bool kIsRagged = true;
  static constexpr bool kGathers = true;
  static constexpr bool kCountsOnDevice = true;
  static constexpr int kHelperRegisters = 56;
  /// For the 6 us until experts are sorted and looked up.
  static constexpr int kPrefetchKib = 160;
  static constexpr bool kClamps = true;
  static constexpr int kSlotsAhead = 3;  ///< It hides the look at the routing too.

  TILEPIPE_DEVICE explicit ExpertsOperation(const Operands& operands) : operands_(operands) {}

  /// Only the routing says how many tickets there are.
  TILEPIPE_DEVICE TicketRules count_tickets(const Block& block) {
    const ExpertSchedule& experts = operands_.experts.schedule;
    row_tiles_ = __ldcg(experts.routing.row_tiles);
    return rules_for_routing(block.parameters.rules, block.schedule(), experts, row_tiles_);
  }
  TILEPIPE_DEVICE Task task(const Block& block, int ticket) const {
    return tilepipe::task(block.schedule(), operands_.experts.schedule, row_tiles_, ticket,
                          block.rank);
  }

  /// The task of the block's own number if every expert has one token tile, from the ids
  /// themselves: the sort is still running. The ids may not be final either, which is harmless to a
  /// hint.
  TILEPIPE_DEVICE Task guess_first_task(const Block& block) const {
    constexpr int kSlotsPerLane = 4;
    const ExpertSchedule& experts = operands_.experts.schedule;
    const StageSchedule& stage = block.schedule().stages[0];
    const int slots = experts.tokens * experts.top_k;
    if (slots > 32 * kSlotsPerLane || operands_.x.data == nullptr) return {};
    std::uint32_t ids[kSlotsPerLane];  // A skipped slot's is the largest number.
#pragma unroll
    for (int i = 0; i < kSlotsPerLane; ++i) {
      const int slot = smaller(i * 32 + block.lane, slots - 1);
      ids[i] = operands_.experts.choices.expert(slot / experts.top_k, slot % experts.top_k,
                                                experts.experts);
    }
    const int earlier_experts = block.worker() / stage.strips;
    std::uint32_t from = 0;
#pragma unroll 1
    for (int passed = 0; passed <= earlier_experts; ++passed) {
      std::uint32_t lowest = ~0U;
#pragma unroll
      for (const std::uint32_t id : ids) lowest = id >= from ? min(lowest, id) : lowest;
      from = __reduce_min_sync(~0U, lowest) + 1;
      if (from == 0) return {};
    }
    return task_in_band(block.schedule(), 0, {static_cast<int>(from) - 1, 0, 0, 1},
                        stage.column_tiles, stage.k_blocks,
                        block.worker() - earlier_experts * stage.strips.value, block.rank);
  }

  TILEPIPE_DEVICE void prefetch_load_maps(const Block& block) const {
    if (block.lane < block.schedule().stage_count)
      ptx::prefetch_map(operands_.maps.stages[block.lane].weight);
  }
  TILEPIPE_DEVICE WeightSource weight_source(const Tile& tile) const {
    return {&maps(tile).weight, &operands_.maps.gate, tile.operands.weight_layout};
  }
  TILEPIPE_DEVICE ptx::StackedBox weight_box(const Tile& tile, const CUtensorMap* map, int inner,
                                             int outer) const {
    return {map, inner, outer, tile.work.weight};
  }
  TILEPIPE_DEVICE TokenSource token_source(const Tile& tile) const {
    const int whole_rows = tile.block.schedule().token_box_rows;
    const int rows = round_up(tile.work.rows, kFewRows);
    if (rows <= kWarpgroupRows && rows < whole_rows) return {&operands_.few_inputs, kFewRows, rows};
    return {&maps(tile).input, whole_rows, whole_rows};
  }
  TILEPIPE_DEVICE bool gathers(const Task& work) const {
    return work.stage == 0 && operands_.x.data != nullptr;
  }
  template <Loader kSide>
  TILEPIPE_DEVICE Gatherer<kSide> gatherer(const Tile& tile, const TokenScales* scales) const {
    return {tile, gathers(tile.work), operands_.x, operands_.experts.schedule.routing.token_of_row,
            scales};
  }

  /// No GEMM follows a task that combines, so the accumulators' registers are free for its loads.
  TILEPIPE_DEVICE bool run_last_stages(const Block& block, TaskQueue& queue, Assignment next,
                                       auto element, int warp) const {
    static_assert(kCombineItems == kMathWarps);
    if (next.task.kind != StageKind::kCombine) return false;
    for (; next.ticket != kNoTicket; next = queue.take_as_warp()) {
      const bool marks = warp == 0 && block.lane == 0 && next.task.has_tile;
      block.ask_for_ticket(warp == 0);  // In the weight loader's place.
      if (marks) block.mark(next.ticket, &TaskRecord::taken_ns);
      __syncwarp();
      if (warp < next.task.rows) {
        Combiner(block.parameters, operands_.experts, element, next.task, warp, block.lane)
            .run(next.epoch, block.skips_waits());
      }
      if (marks) {
        block.mark(next.ticket, &TaskRecord::stored_ns);
        block.mark(next.ticket, &TaskRecord::published_ns);
      }
      __syncwarp();
    }
    return true;
  }

  TILEPIPE_DEVICE void prefetch_output_maps(const Tile& tile) const {
    ptx::prefetch_map(maps(tile).output);
  }
  /// The rows after the task's belong to another expert, so a chunk that it does not fill goes in
  /// parts.
  TILEPIPE_DEVICE void store_chunk(const Tile& tile, int warpgroup, int chunk,
                                   std::uint32_t source) const {
    const Chunks& chunks = tile.operands.chunks;
    const int rows = round_up(tile.work.rows, kExpertRowStep) -
                     (tile.is_swapped ? chunk * chunks.step : warpgroup * kWarpgroupRows);
    const int row_bytes = tile.is_swapped ? chunks.row_bytes : kBlockRowBytes;
    if (rows * row_bytes >= chunks.bytes) {
      return ptx::store_box(tile.chunk_box(maps(tile).output, warpgroup, chunk), source);
    }
    const ptx::Box first = tile.chunk_box(maps(tile).output_tail, warpgroup, chunk);
#pragma unroll 1
    for (int row = 0; row < rows; row += kExpertRowStep) {
      ptx::store_box({first.map, first.inner, first.outer + row}, source + row * row_bytes);
    }
  }

 private:
  TILEPIPE_DEVICE const StageMaps& maps(const Tile& tile) const {
    return operands_.maps.stages[tile.work.stage];
  }

  const Operands& operands_;
  int row_tiles_ = 0;  ///< Of all experts.
};
static_assert(Operation<ExpertsOperation>);

}  // namespace tilepipe::kernels::hopper
