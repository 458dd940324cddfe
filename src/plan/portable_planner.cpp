#include "plan/portable_planner.hpp"

#include <algorithm>

#include "plan/schedule.hpp"
#include "tilepipe/errors.hpp"

namespace tilepipe {
namespace {

// One SM of an H100. Only their ratios matter, and those are much the same on other GPUs.
constexpr double kDramBytesPerSmUs = 23e3;
constexpr double kPortableTaskUs = 5;
constexpr double kHandOverUs = 1.5;
constexpr double kPartialBytesPerUs = 18e3;

/// Here the window is how far a tile prefetches into L2 before it waits. Twice as much gains 1% on
/// an H100, but only GPUs with many SMs have the L2 for it.
constexpr int kPrefetchKib = 64;
constexpr int kManySms = 100;
constexpr int kShortestPieceBlocks = 4;

/// One K block of the smallest shape that holds the tile. The low shapes wait for DRAM's latency,
/// so a narrower tile is no quicker.
double portable_block_us(std::int64_t rows, int width) {
  if (rows <= kWarpRows) return 0.48;
  if (rows <= kWarpgroupRows) return 0.5;
  return width <= kTileRows ? 0.72 : 1.1;
}

struct EstimatedStage {
  double time_us;
  StagePlan stage;
};

/// Tasks run in waves, each as slow as an SM or as DRAM. The finishers come last.
double estimate_us(const Plan& layout, const StagePlan& stage, const LayerShape& layer,
                   std::int64_t tokens, int sms) {
  const std::int64_t rows = smaller(tokens, layout.tile_tokens());
  const std::int64_t tiles =
      ceil_div(tokens, rows) * ceil_div(layer.outputs, tile_columns(stage, layer));
  const std::int64_t tasks = tiles * stage.splits;
  const auto blocks = static_cast<double>(ceil_div(k_blocks(layer), stage.splits));
  const double task_bytes = static_cast<double>(layer.inputs * layer.weight_rows()) *
                            kElementBytes / static_cast<double>(tasks);
  const auto wave_us = [&](std::int64_t busy_sms) {
    const double dram_us = task_bytes * static_cast<double>(busy_sms) / (sms * kDramBytesPerSmUs);
    return kPortableTaskUs + std::max(blocks * portable_block_us(rows, stage.tile_width), dram_us);
  };
  const std::int64_t full_waves = tasks / sms;
  const double waves_us = static_cast<double>(full_waves) * wave_us(sms) +
                          (tasks % sms == 0 ? 0 : wave_us(tasks % sms));
  if (stage.splits == 1) return waves_us;
  const auto partial_bytes = static_cast<double>(rows * stage.tile_width) * sizeof(float);
  const auto trips = static_cast<double>(stage.splits * ceil_div(tiles, sms));
  return waves_us + kHandOverUs + trips * partial_bytes / kPartialBytesPerUs;
}

/// The layer's stages, the best first.
std::vector<EstimatedStage> ranked_stages(const Plan& layout, const ChainShape& shape,
                                          const LayerShape& layer, int sms) {
  const bool is_low = smaller(shape.tokens, layout.tile_tokens()) <= kWarpgroupRows;
  const int step = layout.is_swapped() ? kTileRows : tile_width_step(layer);
  StagePlan stage{.group_rows = 2048 / layout.tile_tokens(),
                  .stream_weights = shape.tokens <= 1024,
                  .window_kib = sms >= kManySms ? 2 * kPrefetchKib : kPrefetchKib};
  std::vector<EstimatedStage> stages;
  for (stage.tile_width = is_low ? kTileRows : kMaxTileWidth; stage.tile_width >= step;
       stage.tile_width -= step) {
    for (stage.splits = 1; stage.splits <= kMaxSplits; ++stage.splits) {
      if (stage.splits > 1 &&
          (k_blocks(layer) < std::int64_t{stage.splits} * kShortestPieceBlocks ||
           partial_bytes(layout, stage, layer, shape.tokens) >
               kMaxPartialBytes / shape.layer_count)) {
        break;
      }
      stages.push_back({estimate_us(layout, stage, layer, shape.tokens, sms), stage});
    }
  }
  std::ranges::stable_sort(stages, {}, &EstimatedStage::time_us);
  return stages;
}

struct EstimatedPlan {
  double time_us;
  Plan plan;
};

/// Adds the layout's best plan, and those that take one of the next `others` for one stage.
void add_plans(Plan plan, const ChainShape& shape, int sms, int others,
               std::vector<EstimatedPlan>& plans) {
  std::vector<std::vector<EstimatedStage>> ranked;
  double best_us = 0;
  for (int layer = 0; layer < shape.layer_count; ++layer) {
    ranked.push_back(ranked_stages(plan, shape, shape.layers()[layer], sms));
    plan.stages[layer] = ranked.back().front().stage;
    best_us += ranked.back().front().time_us;
  }
  if (find_flaw(plan, shape)) return;
  plans.push_back({best_us, plan});
  for (int layer = 0; layer < shape.layer_count; ++layer) {
    const std::vector<EstimatedStage>& stages = ranked[layer];
    for (int rank = 1; rank <= others && rank < std::ssize(stages); ++rank) {
      EstimatedPlan other{best_us + (stages[rank].time_us - stages.front().time_us), plan};
      other.plan.stages[layer] = stages[rank].stage;
      if (!find_flaw(other.plan, shape)) plans.push_back(other);
    }
  }
}

}  // namespace

std::vector<Plan> portable_candidates(const ChainShape& shape, int sms, int count) {
  std::vector<EstimatedPlan> estimated;
  add_plans({.stage_count = shape.layer_count}, shape, sms, count - 1, estimated);
  // Lower tiles spread a small problem over more SMs.
  if (shape.tokens > kWarpgroupRows && std::ranges::all_of(shape.layers(), can_swap)) {
    add_plans({.stage_count = shape.layer_count, .token_width = kWarpgroupRows}, shape, sms,
              count - 1, estimated);
  }
  if (estimated.empty()) throw InvalidArgument("tilepipe: the problem has too many tiles to plan");
  std::ranges::stable_sort(estimated, {}, &EstimatedPlan::time_us);
  std::vector<Plan> plans;
  for (const EstimatedPlan& each : estimated) {
    if (std::ssize(plans) < count) plans.push_back(each.plan);
  }
  return plans;
}

Plan choose_portable_plan(const ChainShape& shape, int sms) {
  return portable_candidates(shape, sms, 1).front();
}

Plan made_portable(Plan plan) {
  plan.cluster_size = 1;
  for (int index = 0; index < plan.stage_count; ++index) {
    StagePlan& stage = plan.stages[index];
    stage = {.tile_width = stage.tile_width,
             .group_rows = stage.group_rows,
             .stream_weights = stage.stream_weights,
             .window_kib = kPrefetchKib,
             .mixes_experts = stage.mixes_experts};
  }
  return plan;
}

std::vector<Plan> made_portable(const std::vector<Plan>& plans) {
  std::vector<Plan> distinct;
  for (const Plan& plan : plans) {
    const Plan portable = made_portable(plan);
    if (std::ranges::count(distinct, portable) == 0) distinct.push_back(portable);
  }
  return distinct;
}

}  // namespace tilepipe
