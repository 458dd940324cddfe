#include "plan/decode_schedule.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>

namespace tilepipe {
namespace {

int steps_in(int kib, const DecodeStageSchedule& stage) {
  return std::max(1, (kib * 1024 + stage.step_bytes() / 2) / stage.step_bytes());
}

DecodeStageSchedule gemm_schedule(const Layer& layer, const StagePlan& plan, int cluster_size) {
  DecodeStageSchedule stage = decode_tiling({.inputs = layer.inputs(),
                                             .outputs = layer.weight.rows,
                                             .gated = layer.gate.has_value(),
                                             .main_loop = layer.main_loop()},
                                            plan.tile_width);
  stage.window = steps_in(plan.window_kib, stage);
  stage.waiting_window =
      plan.waiting_window_kib == 0 ? stage.window : steps_in(plan.waiting_window_kib, stage);
  // DRAM likes 256 bytes of a row at a time, but a short K must still be shared out evenly.
  stage.run_shift = stage.steps >= 8 * cluster_size ? 1 : 0;
  return stage;
}

void stack(DecodeStageSchedule& stage, Stacking stacking, int most_experts, int cluster_size) {
  stage.stacking = stacking;
  if (stacking == Stacking::kOutputs) {
    stage.per_expert = {stage.tiles};
    stage.tiles *= most_experts;
    return;
  }
  // All blocks take as many steps. Those past the weight's end load zeros.
  stage.per_expert = {ceil_div(stage.steps, cluster_size)};
  if (stage.per_expert.value % 2 != 0) stage.run_shift = 0;
}

}  // namespace

bool fits_decode(const ChainShape& shape) {
  return shape.tokens > 0 && shape.tokens <= kMaxDecodeTokens &&
         std::ranges::all_of(shape.layers(), [](const LayerShape& layer) {
           return !layer.transposed && layer.link == Link::kNone &&
                  std::min(layer.inputs, layer.outputs) > 0 &&
                  std::max(layer.inputs, layer.outputs) <= kMaxDecodeOutputs;
         });
}

std::optional<std::string> find_decode_flaw(const Plan& plan, const ChainShape& shape) {
  if (!fits_decode(shape)) {
    return fmt::format("the decode kernel takes 1 to {} tokens, and weights in [out, in] order",
                       kMaxDecodeTokens);
  }
  if (plan.cluster_size > kMaxDecodeCluster ||
      !std::has_single_bit(static_cast<unsigned>(plan.cluster_size))) {
    return fmt::format("cluster_size is {}, but must be a power of two up to {}", plan.cluster_size,
                       kMaxDecodeCluster);
  }
  for (int index = 0; index < plan.stage_count; ++index) {
    const StagePlan& stage = plan.stages[index];
    if (stage.tile_width < 1 || stage.tile_width % kDecodeWidthStep != 0 ||
        stage.tile_width > 2 * kPanelRows) {
      return fmt::format("in stage {}, tile_width is {}, but must be a multiple of {} up to {}",
                         index, stage.tile_width, kDecodeWidthStep, 2 * kPanelRows);
    }
    if (stage.window_kib < 1 || std::max(stage.window_kib, stage.waiting_window_kib) > kRingKib)
      return fmt::format("in stage {}, the windows must be 1 to {} KiB", index, kRingKib);
  }
  return std::nullopt;
}

DecodeStageSchedule decode_tiling(const LayerShape& layer, int tile_width) {
  DecodeStageSchedule stage{};
  // The ring of inputs has no room for two K blocks of 4-bit weights in a step.
  const bool has_halves = tile_width <= kPanelRows && layer.main_loop != MainLoop::k4Bit;
  stage.panels = layer.gated ? Panels::kGateAndUp : has_halves ? Panels::kHalves : Panels::kRows;
  stage.panel_rows = stage.panels == Panels::kHalves ? tile_width : tile_width / 2;
  stage.tile_columns = layer.gated ? stage.panel_rows : tile_width;
  stage.outputs = static_cast<int>(layer.outputs);
  stage.inputs = static_cast<int>(layer.inputs);
  stage.tiles = ceil_div(stage.outputs, stage.tile_columns);
  stage.block_k = decode_block_k(layer.main_loop);
  stage.steps = ceil_div(stage.inputs, stage.step_columns());
  return stage;
}

DecodeSchedule make_schedule(std::span<const DecodeStage> stages, int first, const Plan& plan,
                             int most_experts) {
  DecodeSchedule schedule{};
  schedule.first_expert_ticket = INT_MAX;
  schedule.choosing_stage = -1;
  schedule.tokens = static_cast<int>(stages.front().stream.input.rows);
  schedule.cluster_size = plan.cluster_size;
  schedule.cluster_shift = std::countr_zero(static_cast<unsigned>(plan.cluster_size));
  schedule.owners = std::min(plan.cluster_size, ceil_div(schedule.tokens, 2));
  for (const DecodeStage& given : stages) {
    const int number = first + schedule.stage_count;
    DecodeStageSchedule& stage = schedule.stages[schedule.stage_count++];
    if (given.is_gemm()) {
      stage = gemm_schedule(given.layer, plan.stages[given.planned], plan.cluster_size);
    } else {
      stage.kind = StageKind::kRowPass;
      stage.tiles = 1;
      stage.outputs = static_cast<int>(given.stream.input.columns);
      stage.tile_columns = stage.outputs;
    }
    stage.source = std::max(given.source - first, -1);
    stage.second_source = std::max(given.second_source - first, -1);
    stage.layer = given.planned;
    stage.first_ticket = schedule.ticket_count;
    if (given.chooses) schedule.choosing_stage = number - first;
    if (given.stacking != Stacking::kNone) {
      stack(stage, given.stacking, most_experts, plan.cluster_size);
      schedule.first_expert_ticket = std::min(schedule.first_expert_ticket, stage.first_ticket);
    }
    schedule.ticket_count +=
        given.is_gemm() ? stage.tiles : ceil_div(schedule.tokens, plan.cluster_size);
    stage.first_flag = schedule.flag_count;
    const bool has_reader = std::ranges::any_of(stages, [&](const DecodeStage& reader) {
      return reader.source == number || reader.second_source == number;
    });
    stage.flags_per_tile =
        has_reader ? Divisor{given.is_gemm() ? schedule.owners : schedule.tokens} : Divisor{0, 0};
    schedule.flag_count = stage.end_flag();
  }
  return schedule;
}

}  // namespace tilepipe
