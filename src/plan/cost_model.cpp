#include "plan/cost_model.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <vector>

namespace tilepipe {
namespace {

constexpr double kNever = std::numeric_limits<double>::infinity();
constexpr double kEpsilon = 1e-6;

using StageCosts = std::array<TaskCost, kMaxLayers>;

struct Cohort {
  int workers = 0;
  double free_at_us = 0;  ///< While it has no task.
  bool is_busy = false;
  Task work = {};  ///< Its last ticket's.
  int last_ticket = 0;
  double started_us = 0;
  double loaded = 0;    ///< The K block that its weights have reached.
  double block_us = 0;  ///< Its own pace, with a hidden epilogue spread over its blocks.
  double load_limit = 0;
};

/// Tickets up to this one are published at this time.
struct Publication {
  int last_ticket;
  double time_us;
};

class Playback {
 public:
  Playback(const KernelSpec& kernel, const Machine& machine, const Schedule& schedule,
           const StageCosts& costs)
      : machine_(machine),
        schedule_(schedule),
        costs_(costs),
        hides_epilogue_(kernel.is_warp_specialized),
        workers_(std::max(1, machine.sms / schedule.cluster_size)) {}

  double run(double give_up_us) {
    if (const double bound_us = least_us(); bound_us > give_up_us) return bound_us;
    cohorts_.reserve(16);
    published_.reserve(32);
    cohorts_.push_back({.workers = workers_, .free_at_us = costs_[0].start_us});
    while (!cohorts_.empty()) {
      hand_out_tickets();
      advance();
      finish_tasks();
    }
    return machine_.launch_us + skipped_us_ + end_us_ + machine_.overlap_loss * overlapped_us();
  }

 private:
  [[nodiscard]] const StageSchedule& stage_of(const Cohort& cohort) const {
    return schedule_.stages[cohort.work.stage];
  }

  /// The first stage's waves, each as slow as its shortest task or as DRAM.
  [[nodiscard]] double least_us() const {
    const StageSchedule& stage = schedule_.stages[0];
    const TaskCost& cost = costs_[0];
    const int waves = ceil_div(stage.split_tickets.value * stage.plan.splits, workers_);
    const int blocks = (stage.k_blocks - stage.plan.finisher_lead) / stage.plan.splits;
    return machine_.launch_us + waves * cost.start_us +
           std::max(cost.block_us * waves * blocks,
                    cost.block_demand.dram * stage.split_tickets.value * stage.k_blocks);
  }

  /// Real tasks drift apart, so the next stage uses less of a partial wave than cohorts would.
  [[nodiscard]] double overlapped_us() const {
    double total_us = 0;
    for (int index = 0; index + 1 < schedule_.stage_count; ++index) {
      const StageSchedule& stage = schedule_.stages[index];
      const int tickets = stage.split_tickets.value * stage.plan.splits;
      if (tickets <= workers_) continue;
      const double spare = static_cast<double>(round_up(tickets, workers_) - tickets) / workers_;
      total_us += spare * costs_[index].block_us * stage.k_blocks / stage.plan.splits;
    }
    return total_us;
  }

  [[nodiscard]] double fixed_us(const Task& work) const {
    const TaskCost& cost = costs_[work.stage];
    return work.is_finisher ? cost.output_us + work.split * cost.partial_load_us
                            : cost.partial_store_us;
  }

  /// From a task's last product to the next one's first load. The pace pays for a hidden epilogue.
  [[nodiscard]] double idle_us(const Task& work) const {
    return costs_[work.stage].start_us + (hides_epilogue_ ? 0 : fixed_us(work));
  }

  /// What so many workers ask for in each microsecond.
  [[nodiscard]] Demand load_of(const Cohort& cohort, int workers) const {
    return workers / cohort.block_us * costs_[cohort.work.stage].block_demand;
  }

  void hand_out_tickets() {
    for (std::size_t i = 0; i < cohorts_.size() && next_ticket_ < schedule_.ticket_count; ++i) {
      Cohort cohort = cohorts_[i];
      if (cohort.is_busy || cohort.free_at_us > now_us_ + kEpsilon) continue;
      cohort.work = task(schedule_, next_ticket_, 0);
      const StageSchedule& stage = stage_of(cohort);
      const int blocks = cohort.work.k_end - cohort.work.k_begin;
      cohort.block_us = costs_[cohort.work.stage].block_us +
                        (hides_epilogue_ ? fixed_us(cohort.work) / blocks : 0);
      const int piece_end =
          stage.first_ticket + (cohort.work.split + 1) * stage.split_tickets.value;

      // Whole waves in the middle of a long stage leave the cohorts as they found them.
      if (const int waves = (piece_end - next_ticket_) / workers_ - 2; waves > 0) {
        const double pace = slowdown(load_of(cohort, workers_));
        skipped_us_ += waves * blocks * cohort.block_us * pace + waves * idle_us(cohort.work);
        next_ticket_ += waves * workers_;
        published_.push_back({next_ticket_ - 1, -kNever});
      }
      const int spare = cohort.workers - std::min(cohort.workers, piece_end - next_ticket_);
      cohort.workers -= spare;
      next_ticket_ += cohort.workers;
      cohort.last_ticket = next_ticket_ - 1;
      cohort.work = task(schedule_, cohort.last_ticket, 0);
      cohort.is_busy = true;
      cohort.started_us = now_us_;
      cohort.loaded = cohort.work.k_begin;
      cohorts_[i] = cohort;
      if (spare > 0) cohorts_.push_back({.workers = spare});
    }
    if (next_ticket_ == schedule_.ticket_count) {
      std::erase_if(cohorts_, [](const Cohort& cohort) { return !cohort.is_busy; });
    }
  }

  /// How far along K the cohort's input reaches once tickets up to `last_ticket` are published.
  [[nodiscard]] double input_reach(const Cohort& cohort, int last_ticket) const {
    const StageSchedule& stage = stage_of(cohort);
    if (last_ticket + 1 >= stage.first_ticket) return kNever;
    const StageSchedule& source = schedule_.stages[cohort.work.stage - 1];
    const int before_band =
        cohort.work.row_tile / source.plan.band_tiles * source.band_tickets.value;
    const int in_band =
        std::min(source.band_tickets.value, source.split_tickets.value - before_band);
    const int done =
        last_ticket + 1 - (stage.first_ticket - source.split_tickets.value) - before_band;
    return std::max(0.0, static_cast<double>(stage.k_blocks) * done / in_band);
  }

  /// The last ticket up to which all of those below `bound` are published by `time_us`.
  [[nodiscard]] int published_up_to(int bound, double time_us) const {
    int last = -1;
    for (const Publication& each : published_) {
      if (each.last_ticket < bound && each.time_us <= time_us + kEpsilon)
        last = std::max(last, each.last_ticket);
    }
    return last;
  }

  /// Moves time on to the next moment at which some cohort's state changes.
  void advance() {
    Demand load;
    double step_us = kNever;
    const auto wake_at = [&](double time_us) {
      if (time_us > now_us_ + kEpsilon) step_us = std::min(step_us, time_us - now_us_);
    };
    for (Cohort& cohort : cohorts_) {
      if (!cohort.is_busy) {
        wake_at(cohort.free_at_us);
        continue;
      }
      const double reach =
          input_reach(cohort, published_up_to(stage_of(cohort).first_ticket, now_us_));
      cohort.load_limit =
          std::min<double>(cohort.work.k_end, std::max<double>(reach, cohort.work.k_begin) +
                                                  costs_[cohort.work.stage].ring_blocks);
      if (is_loading(cohort)) load = load + load_of(cohort, cohort.workers);
    }
    for (const Publication& each : published_) wake_at(each.time_us);

    const double pace = slowdown(load);
    for (const Cohort& cohort : cohorts_) {
      if (is_loading(cohort)) {
        step_us = std::min(step_us, (cohort.load_limit - cohort.loaded) * cohort.block_us * pace);
      }
    }
    if (step_us == kNever) return;
    for (Cohort& cohort : cohorts_) {
      if (is_loading(cohort)) cohort.loaded += step_us / (cohort.block_us * pace);
    }
    now_us_ += step_us;
    dram_share_ = load.dram / pace;
  }

  [[nodiscard]] static bool is_loading(const Cohort& cohort) {
    return cohort.is_busy && cohort.loaded < cohort.load_limit - kEpsilon;
  }

  /// When the cohort's product can end, given when each slice of its input was published.
  [[nodiscard]] double multiplied_us(const Cohort& cohort) const {
    const int bound = stage_of(cohort).first_ticket;
    double end_us = now_us_;
    double reach = input_reach(cohort, -1);
    for (const Publication& each : published_) {
      if (each.last_ticket >= bound || reach >= cohort.work.k_end) continue;
      const double further = input_reach(cohort, each.last_ticket);
      if (further <= std::max<double>(reach, cohort.work.k_begin)) continue;
      const double blocks = cohort.work.k_end - std::max<double>(reach, cohort.work.k_begin);
      end_us = std::max(end_us, each.time_us + blocks * costs_[cohort.work.stage].block_us);
      reach = further;
    }
    if (reach < cohort.work.k_end) return kNever;
    return end_us;
  }

  /// When the piece before the finisher's has handed over the partials of the cohort's tiles.
  [[nodiscard]] double partials_ready_us(const Cohort& cohort) const {
    if (!cohort.work.is_finisher || cohort.work.split == 0) return 0;
    const StageSchedule& stage = stage_of(cohort);
    const int needed = cohort.last_ticket - stage.split_tickets.value;
    const int bound = stage.first_ticket + cohort.work.split * stage.split_tickets.value;
    double ready_us = kNever;
    for (const Publication& each : published_) {
      if (each.last_ticket >= needed && each.last_ticket < bound)
        ready_us = std::min(ready_us, each.time_us);
    }
    return ready_us;
  }

  void finish_tasks() {
    for (Cohort& cohort : cohorts_) {
      if (!cohort.is_busy || cohort.loaded < cohort.work.k_end - kEpsilon) continue;
      const double accumulated_us = std::max(multiplied_us(cohort), partials_ready_us(cohort));
      if (accumulated_us == kNever) continue;
      const double spread_us = machine_.finish_spread * dram_share_ * (now_us_ - cohort.started_us);
      const double stored_us = accumulated_us + fixed_us(cohort.work) + spread_us;
      published_.push_back(
          {cohort.last_ticket,
           stored_us + (cohort.work.is_finisher ? machine_.signal_us : machine_.split_us)});
      end_us_ = std::max(end_us_, stored_us);
      cohort.is_busy = false;
      cohort.free_at_us = accumulated_us + idle_us(cohort.work);
    }
  }

  const Machine& machine_;
  const Schedule& schedule_;
  const StageCosts& costs_;
  bool hides_epilogue_;
  int workers_;
  std::vector<Cohort> cohorts_;
  std::vector<Publication> published_;
  int next_ticket_ = 0;
  double now_us_ = 0;
  double skipped_us_ = 0;
  double end_us_ = 0;
  double dram_share_ = 0;
};

}  // namespace

double predict_us(const KernelSpec& kernel, const Machine& machine, const PlanShape& shape,
                  const Plan& plan, int first_layer, int layer_count, double give_up_us) {
  Schedule schedule = make_schedule(shape.chain, plan, first_layer, layer_count);
  if (shape.is_ragged()) schedule.tokens = shape.tokens_per_weight;
  StageCosts costs;
  for (int stage = 0; stage < layer_count; ++stage)
    costs[stage] =
        kernel.task_cost(machine, schedule, stage, shape.chain.layers()[first_layer + stage]);
  if (shape.is_ragged()) {
    // Ragged tiles run like one long chain in which each weight has raster bands of its own.
    ChainShape all = shape.chain;
    all.tokens = std::int64_t{shape.token_tiles} * plan.tile_tokens();
    Plan banded = plan;
    for (StagePlan& stage : banded.stages) {
      stage.band_tiles = smaller(stage.band_tiles, schedule.row_tiles);
      stage.pairing = Pairing::kSharedTokens;  // A token tile takes a ticket in every strip.
    }
    schedule = make_schedule(all, banded, first_layer, layer_count);
  }
  return Playback(kernel, machine, schedule, costs).run(give_up_us);
}

bool prefers_cublaslt(const Machine& machine, DType dtype, const ChainShape& shape, double own_us) {
  const LibraryFit& fit = machine.cublaslt;
  const auto tokens = static_cast<double>(shape.tokens);
  double total_us = 0;
  for (const LayerShape& layer : shape.layers()) {
    if (layer.main_loop != MainLoop::k16Bit) return false;
    // It stores sums before their activation, where FP16 could overflow.
    if (dtype == DType::kFloat16 && (layer.gated || layer.activation != Activation::kIdentity))
      return false;
    const auto bytes = static_cast<double>(layer.weight_bytes());
    const double memory_us = transfer_us(bytes, machine.dram_gb_per_s);
    const double arithmetic_us = 2 * tokens * bytes / kElementBytes / (fit.tflops * 1e6);
    total_us += fit.launch_us + std::pow(std::pow(memory_us, fit.sharpness) +
                                             std::pow(arithmetic_us, fit.sharpness),
                                         1 / fit.sharpness);
    if (!layer.gated &&
        (layer.activation == Activation::kIdentity || layer.activation == Activation::kGeluTanh))
      continue;
    const auto values = static_cast<double>(layer.weight_rows() + layer.outputs);
    total_us += fit.pass_us + transfer_us(tokens * values * kElementBytes, fit.pass_gb_per_s);
  }
  return total_us < own_us;
}

}  // namespace tilepipe
