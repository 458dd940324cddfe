#include "measure/tuner.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "tilepipe/errors.hpp"

namespace tilepipe {
namespace {

constexpr double kFirstLookUs = 500;
constexpr double kLongestLookUs = 4e3;
/// A smaller gain could be noise, and might be a loss in the next run.
constexpr double kClearGain = 1.01;

/// Shares of the budget. The rest is left for the final comparison.
constexpr double kPlanShare = 0.5;
constexpr double kCublasLtShare = 0.25;

struct TimedChoice {
  RecordedChoice recorded;
  double latest_us;
};

void keep_fastest(std::vector<TimedChoice>& field, std::size_t count) {
  std::stable_sort(field.begin(), field.end(), [](const TimedChoice& a, const TimedChoice& b) {
    return a.latest_us < b.latest_us;
  });
  field.erase(field.begin() + static_cast<std::ptrdiff_t>(count), field.end());
}

void look_again(std::vector<TimedChoice>& field, const Effort& effort) {
  std::vector<Recording> recordings;
  recordings.reserve(field.size());
  for (const TimedChoice& timed : field) recordings.push_back(timed.recorded.recording);
  const std::vector<double> times_us = compare(recordings, effort);
  for (std::size_t i = 0; i < field.size(); ++i) field[i].latest_us = times_us[i];
}

/// Times the choices in one interleaved run. Equal ones run once, and so get the same time.
std::vector<double> time_distinct(std::span<const RecordedChoice> choices, const Effort& effort) {
  std::vector<Tuned> distinct;
  std::vector<Recording> recordings;
  std::vector<std::size_t> places;
  for (const RecordedChoice& recorded : choices) {
    places.push_back(std::find(distinct.begin(), distinct.end(), recorded.tuned) -
                     distinct.begin());
    if (places.back() < distinct.size()) continue;
    distinct.push_back(recorded.tuned);
    recordings.push_back(recorded.recording);
  }
  const std::vector<double> distinct_us = compare(recordings, effort);
  std::vector<double> times_us;
  times_us.reserve(places.size());
  for (const std::size_t place : places) times_us.push_back(distinct_us[place]);
  return times_us;
}

}  // namespace

Search::Search(Prepare prepare, int layer_count, Kernel kernel)
    : prepare_(std::move(prepare)), layer_count_(layer_count), kernel_(kernel) {}

std::optional<RecordedChoice> Search::enter(const Tuned& candidate) {
  ++tried_;
  try {
    return RecordedChoice{candidate, prepare_(candidate)};
  } catch (const OutOfMemoryError&) {
    throw;  // It says nothing about the candidate.
  } catch (const std::exception& error) {
    rejected_.push_back(fmt::format("{} {}: {}", backend_of(candidate, kernel_),
                                    describe(candidate, layer_count_), error.what()));
    return std::nullopt;
  }
}

std::optional<RecordedChoice> Search::fastest(std::optional<RecordedChoice> incumbent,
                                              std::span<const Tuned> challengers, double budget_s) {
  const Stopwatch watch;
  std::vector<TimedChoice> field;
  const auto take_first_look = [&field](std::optional<RecordedChoice> recorded) {
    if (!recorded) return;
    const double time_us = recorded->recording(kFirstLookUs);
    field.push_back({std::move(*recorded), time_us});
  };
  take_first_look(std::move(incumbent));
  for (const Tuned& challenger : challengers) {
    if (watch.elapsed_s() > budget_s / 2) break;
    take_first_look(enter(challenger));
  }
  if (field.empty()) return std::nullopt;

  double look_us = kFirstLookUs;
  while (field.size() > 2 && watch.elapsed_s() < budget_s) {
    keep_fastest(field, ceil_div(field.size(), 2));
    look_us = std::min(2 * look_us, kLongestLookUs);
    // The last few are close, so one disturbed sample must not decide between them.
    look_again(field, {.rounds = field.size() <= 4 ? 3 : 1, .round_us = look_us});
  }
  keep_fastest(field, 1);
  return std::move(field.front().recorded);
}

std::optional<RecordedChoice> Search::fastest_cublaslt(std::optional<RecordedChoice> incumbent,
                                                       double budget_s) {
  if (!incumbent) incumbent = enter(gpu::CublasLtChoice{});
  for (int layer = 0; incumbent && layer < layer_count_; ++layer) {
    auto choice = std::get<gpu::CublasLtChoice>(incumbent->tuned);
    std::vector<Tuned> challengers;
    while (++choice[layer] < gpu::kCublasLtCandidates) challengers.emplace_back(choice);
    incumbent = fastest(std::move(incumbent), challengers, budget_s / layer_count_);
  }
  return incumbent;
}

Outcome find_winner(const SearchSpace& space, const Prepare& prepare, double budget_s) {
  const Stopwatch watch;
  Search search(prepare, space.layer_count, space.kernel);
  const std::vector<Tuned> plans(space.plans.begin(), space.plans.end());
  bool is_cublaslt_first = plans.empty() || space.starts_from_cublaslt;
  std::optional<RecordedChoice> untuned =
      search.enter(is_cublaslt_first ? gpu::CublasLtChoice{} : plans.front());
  if (!untuned && is_cublaslt_first && !plans.empty()) {  // cuBLASLt may not be installed.
    is_cublaslt_first = false;
    untuned = search.enter(plans.front());
  }
  if (!untuned) {
    throw DeviceError("tilepipe.tune: the untuned choice failed: " + search.rejected().front());
  }

  std::vector<RecordedChoice> finalists{*untuned};
  if (!plans.empty()) {
    auto best =
        search.fastest(is_cublaslt_first ? std::nullopt : untuned,
                       std::span(plans).subspan(is_cublaslt_first ? 0 : 1), kPlanShare * budget_s);
    if (best) finalists.push_back(std::move(*best));
  }
  if (space.cublaslt) {
    const double share = kCublasLtShare + (plans.empty() ? kPlanShare : 0);
    auto best =
        search.fastest_cublaslt(is_cublaslt_first ? untuned : std::nullopt, share * budget_s);
    if (best) finalists.push_back(std::move(*best));
  }

  // The search's own times flatter its winners, which were picked for them. These are fresh.
  const std::vector<double> times_us =
      time_distinct(finalists, {.limit_s = budget_s - watch.elapsed_s()});
  Outcome outcome{.winner = untuned->tuned,
                  .winner_us = times_us.front(),
                  .untuned_us = times_us.front(),
                  .tried = search.tried(),
                  .rejected = search.rejected()};
  for (std::size_t i = 0; i < finalists.size(); ++i) {
    const bool is_plan = std::holds_alternative<Plan>(finalists[i].tuned);
    std::optional<double>& route_us = is_plan ? outcome.plan_us : outcome.cublaslt_us;
    route_us = std::min(route_us.value_or(times_us[i]), times_us[i]);
    if (times_us[i] * kClearGain < outcome.untuned_us && times_us[i] < outcome.winner_us) {
      outcome.winner = finalists[i].tuned;
      outcome.winner_us = times_us[i];
    }
  }
  return outcome;
}

std::string_view backend_of(const Tuned& tuned, Kernel kernel) {
  const auto* plan = std::get_if<Plan>(&tuned);
  if (plan == nullptr) return name(Kernel::kCublasLt);
  return name(kernel == Kernel::kDecode && !plan->is_decode ? Kernel::kHopper : kernel);
}

std::string describe(const Tuned& tuned, int layer_count) {
  if (const auto* plan = std::get_if<Plan>(&tuned)) return describe(*plan);
  const auto& choice = std::get<gpu::CublasLtChoice>(tuned);
  return fmt::format("#{}", fmt::join(choice.begin(), choice.begin() + layer_count, " | #"));
}

}  // namespace tilepipe
