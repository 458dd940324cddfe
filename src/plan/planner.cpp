#include "plan/planner.hpp"

#include <algorithm>
#include <limits>

#include "plan/cost_model.hpp"
#include "plan/plan_space.hpp"
#include "tilepipe/errors.hpp"

namespace tilepipe {
namespace {

struct Scored {
  double time_us;
  Plan plan;
};

/// Improves one stage at a time, and remembers every whole plan that it scores.
class Search {
 public:
  Search(const ChainShape& shape, const Machine& machine, bool keeps_all)
      : shape_(shape), machine_(machine), keeps_all_(keeps_all) {
    // No tile tells these token counts apart, so they share their plans.
    shape_.tokens = round_up(shape.tokens, kTokenWidthStep);
  }

  /// Sorted by predicted time. Ties keep the order of the search, so the choice is reproducible.
  std::vector<Scored> run(bool pipelined) {
    for (const Plan& layout : plan_layouts(shape_, machine_)) search(layout, pipelined);
    if (scored_.empty()) throw InvalidArgument("tilepipe: the problem has too many tiles to plan");
    std::stable_sort(scored_.begin(), scored_.end(),
                     [](const Scored& a, const Scored& b) { return a.time_us < b.time_us; });
    return std::move(scored_);
  }

 private:
  void search(Plan plan, bool pipelined) {
    const int layers = shape_.layer_count;
    for (int layer = 0; layer < layers; ++layer) {
      choices_[layer] = stage_choices(plan, shape_, layer, machine_);
      plan.stages[layer] = choices_[layer].front();
    }
    if (find_flaw(plan, shape_)) return;

    double time_us = 0;
    for (int layer = 0; layer < layers; ++layer) time_us += improve(plan, layer, layer, 1);
    if (pipelined && layers > 1) {
      // A stage matters to the ones beside it: its idle SMs start the next, if their input is
      // ready.
      for (int visit = 0; visit < 2 * layers - 1; ++visit) {
        const int layer = std::abs(layers - 1 - visit);
        const int first = std::max(0, layer - 1);
        improve(plan, layer, first, std::min(layers, layer + 2) - first);
      }
      time_us = predict_us(machine_, shape_, plan, 0, layers);
    }
    scored_.push_back({time_us, plan});
  }

  /// Gives `layer` its best stage, as judged on a launch of `count` layers from `first` on.
  double improve(Plan& plan, int layer, int first, int count) {
    Plan trial = plan;
    double best_us = std::numeric_limits<double>::infinity();
    for (const StagePlan& choice : choices_[layer]) {
      trial.stages[layer] = choice;
      if (find_flaw(trial, shape_)) continue;
      const double time_us = predict_us(machine_, shape_, trial, first, count);
      if (time_us < best_us) {
        best_us = time_us;
        plan = trial;
      }
      if (keeps_all_)
        scored_.push_back({predict_us(machine_, shape_, trial, 0, shape_.layer_count), trial});
    }
    return best_us;
  }

  ChainShape shape_;
  const Machine& machine_;
  bool keeps_all_;
  std::array<std::vector<StagePlan>, kMaxLayers> choices_;
  std::vector<Scored> scored_;
};

}  // namespace

Plan choose_plan(const ChainShape& shape, const Machine& machine, bool pipelined) {
  return Search(shape, machine, /*keeps_all=*/false).run(pipelined).front().plan;
}

std::vector<Plan> candidate_plans(const ChainShape& shape, const Machine& machine, int count) {
  std::vector<Plan> plans;
  const auto add = [&](const Plan& plan) {
    if (std::ssize(plans) < count && std::find(plans.begin(), plans.end(), plan) == plans.end()) {
      plans.push_back(plan);
    }
  };
  const Plan chosen = choose_plan(shape, machine, /*pipelined=*/true);
  add(chosen);
  for (const Plan& variant : setting_variants(chosen, shape)) add(variant);
  for (const Scored& each : Search(shape, machine, /*keeps_all=*/true).run(/*pipelined=*/true)) {
    add(each.plan);
  }
  return plans;
}

}  // namespace tilepipe
