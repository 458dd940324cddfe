#include "plan/planner.hpp"

#include <algorithm>

#include "plan/cost_model.hpp"
#include "plan/plan_memo.hpp"
#include "plan/plan_space.hpp"
#include "tilepipe/errors.hpp"

namespace tilepipe {
namespace {

// The load of ragged work is an estimate, so a narrower tile must be predicted to win clearly.
constexpr double kClearGain = 0.98;

/// Improves one stage at a time. For tuning it remembers every whole plan that it tries.
class Search {
 public:
  Search(const PlanShape& shape, const PlanTarget& target, const Constraints& constraints,
         bool is_for_tuning)
      : machine_(target.machine),
        space_{shape, target.kernel, machine_, constraints, is_for_tuning},
        layers_(shape.chain.layer_count),
        overlaps_(constraints.pipelined && target.kernel.is_warp_specialized && layers_ > 1) {
    machine_.sms = target.sms;
  }

  [[nodiscard]] const PlanSpace& space() const { return space_; }

  /// Sorted by predicted time. Ties keep the order of the search, so the choice is reproducible.
  std::vector<TimedPlan> run() {
    for (const Plan& layout : space_.layouts()) search(layout);
    if (scored_.empty()) throw InvalidArgument("tilepipe: the problem has too many tiles to plan");
    std::ranges::stable_sort(scored_, {}, &TimedPlan::time_us);
    return std::move(scored_);
  }

 private:
  void search(Plan plan) {
    for (int layer = 0; layer < layers_; ++layer) {
      choices_[layer] = space_.stages(plan, layer);
      plan.stages[layer] = choices_[layer].front();
    }
    if (has_flaw(plan)) return;
    if (space_.is_for_tuning && space_.shape.is_ragged()) return keep_every_combination(plan, 0);

    for (int layer = 0; layer < layers_; ++layer) improve(plan, layer, layer, 1);
    // A stage matters to the ones beside it: its idle SMs start the next, if their input is ready.
    std::array<Plan, kMaxLayers> last_visits;
    for (int visit = 0; overlaps_ && visit < 2 * layers_ - 1; ++visit) {
      const int layer = std::abs(layers_ - 1 - visit);
      const int first = std::max(0, layer - 1);
      if (plan != last_visits[layer])
        improve(plan, layer, first, std::min(layers_, layer + 2) - first);
      last_visits[layer] = plan;
    }
    keep(plan);
  }

  /// Gives `layer` its best stage, as judged on a launch of `count` layers from `first` on.
  void improve(Plan& plan, int layer, int first, int count) {
    if (choices_[layer].size() == 1) return;
    Plan trial = plan;
    double best_us = kNoLimit;
    for (const StagePlan& choice : choices_[layer]) {
      trial.stages[layer] = choice;
      if (has_flaw(trial)) continue;
      if (const double time_us = predict(trial, first, count, best_us); time_us < best_us) {
        best_us = space_.shape.is_ragged() ? kClearGain * time_us : time_us;
        plan = trial;
      }
      if (space_.is_for_tuning) keep(trial);
    }
  }

  void keep_every_combination(Plan& plan, int layer) {
    if (layer == layers_) return keep(plan);
    for (const StagePlan& choice : choices_[layer]) {
      plan.stages[layer] = choice;
      if (!has_flaw(plan)) keep_every_combination(plan, layer + 1);
    }
  }

  void keep(const Plan& plan) {
    const int count = overlaps_ ? layers_ : 1;
    double time_us = 0;
    for (int first = 0; first < layers_; first += count) time_us += predict(plan, first, count);
    scored_.push_back({time_us, plan});
  }

  [[nodiscard]] bool has_flaw(const Plan& plan) const {
    const PlanShape& shape = space_.shape;
    return find_flaw(plan, shape.chain, shape.token_tiles).has_value();
  }

  [[nodiscard]] double predict(const Plan& plan, int first, int count,
                               double give_up_us = kNoLimit) const {
    return predict_us(space_.kernel, machine_, space_.shape, plan, first, count, give_up_us);
  }

  Machine machine_;
  PlanSpace space_;
  int layers_;
  bool overlaps_;
  std::array<std::vector<StagePlan>, kMaxLayers> choices_;
  std::vector<TimedPlan> scored_;
};

struct PlanKey {
  PlanShape shape;
  const KernelSpec* kernel;
  int sms;
  Constraints constraints;

  [[nodiscard]] std::size_t hash() const {
    return ChainShapeHash()(shape.chain) + (std::size_t{1} << 20) * shape.token_tiles +
           shape.tokens_per_weight;
  }
  friend bool operator==(const PlanKey&, const PlanKey&) = default;
};

}  // namespace

TimedPlan choose_timed_plan(const Workload& workload, const PlanTarget& target,
                            const Constraints& constraints) {
  static PlanMemo<PlanKey> memo;
  const PlanKey key{plan_shape(workload), &target.kernel, target.sms, constraints};
  return memo.find_or(key, target.machine, [&] {
    return Search(key.shape, target, constraints, /*is_for_tuning=*/false).run().front();
  });
}

std::vector<Plan> ranked_plans(const Workload& workload, const PlanTarget& target, int count,
                               const Constraints& constraints) {
  const PlanShape shape = plan_shape(workload);
  std::vector<Plan> plans;
  const auto add = [&](const Plan& plan) {
    if (std::ssize(plans) < count && std::ranges::count(plans, plan) == 0 &&
        !std::visit([&](const auto& each) { return find_flaw(plan, each); }, workload)) {
      plans.push_back(plan);
    }
  };
  const Plan chosen = choose_plan(workload, target, constraints);
  Search search(shape, target, constraints, /*is_for_tuning=*/true);
  add(chosen);
  std::ranges::for_each(search.space().variants(chosen), add);
  const std::vector<TimedPlan> ranked = search.run();
  std::ranges::for_each(ranked, add, &TimedPlan::plan);
  // On few SMs the search finds few tilings.
  for (std::size_t i = 0; i < ranked.size() && std::ssize(plans) < count; ++i) {
    std::ranges::for_each(search.space().variants(ranked[i].plan), add);
  }
  return plans;
}

}  // namespace tilepipe
