#include "tune/tuner.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "tilepipe/errors.hpp"

namespace tilepipe {
namespace {

constexpr double kFirstLookUs = 500;
constexpr double kLongestLookUs = 4e3;
/// A smaller gain could be noise, and might be a loss in the next run.
constexpr double kClearGain = 1.01;

/// Shares of the budget. The rest is left for the final race.
constexpr double kPlanShare = 0.5;
constexpr double kCublasLtShare = 0.25;

class Stopwatch {
 public:
  [[nodiscard]] double elapsed_s() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

struct Standing {
  Contender contender;
  double latest_us;
};

void keep_fastest(std::vector<Standing>& field, std::size_t count) {
  std::stable_sort(field.begin(), field.end(),
                   [](const Standing& a, const Standing& b) { return a.latest_us < b.latest_us; });
  field.erase(field.begin() + static_cast<std::ptrdiff_t>(count), field.end());
}

void look_again(std::vector<Standing>& field, const Effort& effort) {
  std::vector<Recording> recordings;
  recordings.reserve(field.size());
  for (const Standing& standing : field) recordings.push_back(standing.contender.recording);
  const std::vector<double> times_us = compare(recordings, effort);
  for (std::size_t i = 0; i < field.size(); ++i) field[i].latest_us = times_us[i];
}

/// Times the contenders in one interleaved run. Equal ones run once, and so get the same time.
std::vector<double> race(std::span<const Contender> contenders, const Effort& effort) {
  std::vector<Tuned> distinct;
  std::vector<Recording> recordings;
  std::vector<std::size_t> lanes;
  for (const Contender& contender : contenders) {
    lanes.push_back(std::find(distinct.begin(), distinct.end(), contender.tuned) -
                    distinct.begin());
    if (lanes.back() < distinct.size()) continue;
    distinct.push_back(contender.tuned);
    recordings.push_back(contender.recording);
  }
  const std::vector<double> lane_us = compare(recordings, effort);
  std::vector<double> times_us;
  times_us.reserve(lanes.size());
  for (const std::size_t lane : lanes) times_us.push_back(lane_us[lane]);
  return times_us;
}

}  // namespace

Search::Search(Prepare prepare, int layer_count, Kernel kernel)
    : prepare_(std::move(prepare)), layer_count_(layer_count), kernel_(kernel) {}

std::optional<Contender> Search::enter(const Tuned& candidate) {
  ++tried_;
  try {
    return Contender{candidate, prepare_(candidate)};
  } catch (const std::exception& error) {
    rejected_.push_back(fmt::format("{} {}: {}", backend_of(candidate, kernel_),
                                    describe(candidate, layer_count_), error.what()));
    return std::nullopt;
  }
}

std::optional<Contender> Search::fastest(std::optional<Contender> holder,
                                         std::span<const Tuned> challengers, double budget_s) {
  const Stopwatch watch;
  std::vector<Standing> field;
  const auto take_first_look = [&field](std::optional<Contender> contender) {
    if (!contender) return;
    const double time_us = contender->recording(kFirstLookUs);
    field.push_back({std::move(*contender), time_us});
  };
  take_first_look(std::move(holder));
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
  return std::move(field.front().contender);
}

std::optional<Contender> Search::fastest_cublaslt(std::optional<Contender> holder,
                                                  double budget_s) {
  if (!holder) holder = enter(gpu::CublasLtChoice{});
  for (int layer = 0; holder && layer < layer_count_; ++layer) {
    auto choice = std::get<gpu::CublasLtChoice>(holder->tuned);
    std::vector<Tuned> challengers;
    while (++choice[layer] < gpu::kCublasLtCandidates) challengers.emplace_back(choice);
    holder = fastest(std::move(holder), challengers, budget_s / layer_count_);
  }
  return holder;
}

Outcome find_winner(const Candidates& candidates, const Prepare& prepare, double budget_s) {
  const Stopwatch watch;
  Search search(prepare, candidates.layer_count, candidates.kernel);
  const std::vector<Tuned> plans(candidates.plans.begin(), candidates.plans.end());
  bool is_cublaslt_first = plans.empty() || candidates.starts_from_cublaslt;
  std::optional<Contender> untuned =
      search.enter(is_cublaslt_first ? gpu::CublasLtChoice{} : plans.front());
  if (!untuned && is_cublaslt_first && !plans.empty()) {  // cuBLASLt may not be installed.
    is_cublaslt_first = false;
    untuned = search.enter(plans.front());
  }
  if (!untuned) {
    throw DeviceError("tilepipe.tune: the untuned choice failed: " + search.rejected().front());
  }

  std::vector<Contender> finalists{*untuned};
  if (!plans.empty()) {
    auto best =
        search.fastest(is_cublaslt_first ? std::nullopt : untuned,
                       std::span(plans).subspan(is_cublaslt_first ? 0 : 1), kPlanShare * budget_s);
    if (best) finalists.push_back(std::move(*best));
  }
  if (candidates.cublaslt) {
    const double share = kCublasLtShare + (plans.empty() ? kPlanShare : 0);
    auto best =
        search.fastest_cublaslt(is_cublaslt_first ? untuned : std::nullopt, share * budget_s);
    if (best) finalists.push_back(std::move(*best));
  }

  // The search's own times flatter its winners, which were picked for them. These are fresh.
  const std::vector<double> times_us = race(finalists, {.limit_s = budget_s - watch.elapsed_s()});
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
  return name(std::holds_alternative<Plan>(tuned) ? kernel : Kernel::kCublasLt);
}

std::string describe(const Tuned& tuned, int layer_count) {
  if (const auto* plan = std::get_if<Plan>(&tuned)) return describe(*plan);
  const auto& choice = std::get<gpu::CublasLtChoice>(tuned);
  return fmt::format("#{}", fmt::join(choice.begin(), choice.begin() + layer_count, " | #"));
}

}  // namespace tilepipe
