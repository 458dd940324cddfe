#include "plan/decode_planner.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <optional>

#include "plan/plan_memo.hpp"

namespace tilepipe {
namespace {

/// Adds up a launch's stages. Each ends when both DRAM and its busiest block are through.
class DecodeModel {
 public:
  DecodeModel(const ChainShape& shape, const Machine& machine, const Residency& clusters)
      : shape_(shape),
        fit_(machine.decode),
        dram_bytes_per_us_(machine.dram_gb_per_s * 1e3),
        clusters_(clusters),
        tokens_(static_cast<int>(shape.tokens)) {}

  /// Without the launch's fixed cost.
  [[nodiscard]] double predict_us(const Plan& plan) const {
    const int size = plan.cluster_size;
    const int workers = clusters_[std::countr_zero(static_cast<unsigned>(size))];
    double start_us = 0;
    double dram_us = 0;
    for (int index = 0; index < plan.stage_count; ++index) {
      const LayerShape& layer = shape_.layers()[index];
      DecodeStageSchedule stage = decode_tiling(layer, plan.stages[index].tile_width);
      const int experts = std::max({layer.output_experts, layer.input_experts, 1});
      stage.tiles *= std::max(layer.output_experts, 1);
      const int blocks = std::min(stage.tiles, workers) * size;
      const int waves = ceil_div(stage.tiles, workers);
      const double idle = waves - static_cast<double>(stage.tiles) / workers;
      const double tasks = waves > 1 ? waves - fit_.wave_overlap * idle : 1;
      const double steps = tasks * ceil_div(stage.steps, size) * std::max(layer.input_experts, 1);
      // No weights come before the launch, or before the choice of their expert.
      const double slots =
          index > 0 && layer.output_experts == 0 ? decode_slots(decode_width(tokens_)) : 0;
      const double early_steps = fit_.prefetch_share * std::min(slots, steps);

      const double loss = fit_.idle_loss * idle / waves + (size < 4 ? fit_.cluster_loss : 0);
      const double byte_us = (1 + loss) / dram_bytes_per_us_;
      const double early_us = early_steps * stage.step_bytes() * blocks * byte_us;
      const double input_share = static_cast<double>(input_bytes(stage)) / stage.step_bytes();
      dram_us = std::max(dram_us, start_us - early_us) +
                static_cast<double>(layer.weight_bytes()) * experts *
                    std::max(byte_us, (1 + input_share) / fit_.l2_gb_per_s / 1e3);
      const double block_us =
          start_us +
          std::max(steps * step_us(layer, stage) + (tasks - 1) * fit_.task_us,
                   (steps - early_steps) * stage.step_bytes() / fit_.sm_dram_gb_per_s / 1e3);

      const double flags = index + 1 < plan.stage_count ? std::min(size, ceil_div(tokens_, 2)) : 0;
      start_us = (block_us + dram_us + std::hypot(block_us - dram_us, fit_.blend_us)) / 2 +
                 fit_.token_us * tokens_ + fit_.flag_us * flags * stage.tiles +
                 fit_.block_us * blocks;
    }
    return start_us;
  }

 private:
  [[nodiscard]] int input_bytes(const DecodeStageSchedule& stage) const {
    return stage.step_columns() * tokens_ * kElementBytes;
  }

  [[nodiscard]] double step_us(const LayerShape& layer, const DecodeStageSchedule& stage) const {
    const double input_us = fit_.input_kib_us * input_bytes(stage) / 1024;
    if (layer.main_loop == MainLoop::k16Bit) return input_us + fit_.step_us;
    const bool has_four_bits = layer.main_loop == MainLoop::k4Bit;
    if (!has_four_bits && (layer.main_loop == MainLoop::kMxfp8 || tokens_ > kMostWarpTokens))
      return input_us + fit_.warpgroup_step_us;
    const int sharing_tokens = stage.panel_rows > kPanelRows / 2 ? decode_width(tokens_) : 0;
    // The fit is FP8's. A step of 4-bit weights has twice the values.
    return input_us +
           (has_four_bits ? 2 : 1) * (fit_.warp_step_us + fit_.shared_port_us * sharing_tokens);
  }

  const ChainShape& shape_;
  const DecodeFit& fit_;
  double dram_bytes_per_us_;
  const Residency& clusters_;
  int tokens_;
};

/// For each size of cluster, improves one stage at a time. Calls `visit` with every plan it tries.
void search_decode(const ChainShape& shape, const Machine& machine, const Residency& clusters,
                   const auto& visit) {
  constexpr int kSweeps = 2;
  const DecodeModel model(shape, machine, clusters);
  for (int shift = 0; shift < std::ssize(clusters) && clusters[shift] > 0; ++shift) {
    Plan plan{.cluster_size = 1 << shift, .stage_count = shape.layer_count, .is_decode = true};
    std::fill_n(
        plan.stages.begin(), plan.stage_count,
        StagePlan{.tile_width = 2 * kPanelRows,
                  .window_kib = std::min(machine.decode.window_kib, kRingKib),
                  .waiting_window_kib = std::min(machine.decode.waiting_window_kib, kRingKib)});
    TimedPlan best{model.predict_us(plan), plan};
    for (int turn = 0; turn < kSweeps * plan.stage_count; ++turn) {
      TimedPlan trial = best;
      for (int width = 2 * kPanelRows; width > 0; width -= kDecodeWidthStep) {
        trial.plan.stages[turn % plan.stage_count].tile_width = width;
        trial.time_us = model.predict_us(trial.plan);
        visit(trial);
        if (trial.time_us < best.time_us) best = trial;
      }
    }
  }
}

struct DecodeKey {
  ChainShape shape;
  Residency clusters;

  [[nodiscard]] std::size_t hash() const { return ChainShapeHash()(shape); }
  friend bool operator==(const DecodeKey&, const DecodeKey&) = default;
};

}  // namespace

TimedPlan choose_decode_plan(const ChainShape& shape, const Machine& machine,
                             const Residency& clusters) {
  static PlanMemo<DecodeKey> memo;
  return memo.find_or({shape, clusters}, machine, [&] {
    std::optional<TimedPlan> best;
    search_decode(shape, machine, clusters, [&](const TimedPlan& trial) {
      if (!best || trial.time_us < best->time_us) best = trial;
    });
    return best.value();
  });
}

std::vector<Plan> ranked_decode_plans(const ChainShape& shape, const Machine& machine,
                                      const Residency& clusters, int count) {
  std::vector<TimedPlan> tried;
  search_decode(shape, machine, clusters, [&](const TimedPlan& trial) { tried.push_back(trial); });
  std::ranges::stable_sort(tried, {}, &TimedPlan::time_us);
  std::vector<Plan> plans;
  for (const auto& [time_us, plan] : tried) {
    // The model is least sure of the cluster's size, so no size takes all places.
    const auto alike = std::ranges::count(plans, plan.cluster_size, &Plan::cluster_size);
    if (std::ssize(plans) < count && 2 * alike < count && std::ranges::count(plans, plan) == 0)
      plans.push_back(plan);
  }
  return plans;
}

}  // namespace tilepipe
