// The search for the fastest plan or cuBLASLt algorithm. It sees candidates only as recordings to
// time.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "measure/timing.hpp"
#include "runtime/tuning_cache.hpp"

namespace tilepipe {

/// Makes a candidate ready to time. It throws if the candidate cannot run or its result is wrong.
using Prepare = std::function<Recording(const Tuned&)>;

struct RecordedChoice {
  Tuned tuned;
  Recording recording;
};

/// Finds the fastest of many candidates by successive halving: a brief look at each, then ever
/// longer ones at the better half.
class Search {
 public:
  Search(Prepare prepare, int layer_count, Kernel kernel = Kernel::kHopper);

  /// Nothing if the candidate is rejected.
  std::optional<RecordedChoice> enter(const Tuned& candidate);

  /// Challengers are tried in order for half of the budget. Nothing if no candidate could run.
  std::optional<RecordedChoice> fastest(std::optional<RecordedChoice> incumbent,
                                        std::span<const Tuned> challengers, double budget_s);

  /// Settles one layer after the other, since they run one after the other.
  std::optional<RecordedChoice> fastest_cublaslt(std::optional<RecordedChoice> incumbent,
                                                 double budget_s);

  [[nodiscard]] int tried() const { return tried_; }
  /// Each rejected candidate, with the reason.
  [[nodiscard]] const std::vector<std::string>& rejected() const { return rejected_; }

 private:
  Prepare prepare_;
  int layer_count_;
  Kernel kernel_;
  int tried_ = 0;
  std::vector<std::string> rejected_;
};

struct SearchSpace {
  /// The untuned plan first. With none, the untuned route is cuBLASLt's first choice.
  std::vector<Plan> plans = {};
  bool cublaslt = true;
  int layer_count = 0;
  Kernel kernel = Kernel::kHopper;  ///< It runs the plans.
  /// The untuned route is cuBLASLt's first choice even with plans, so a plan must beat that.
  bool starts_from_cublaslt = false;
  /// What calls look the winner up by.
  ExpertShape cache_key = {};
};

struct Outcome {
  Tuned winner;
  double winner_us = 0;
  double untuned_us = 0;
  std::optional<double> plan_us = std::nullopt;
  std::optional<double> cublaslt_us = std::nullopt;
  int tried = 0;
  std::vector<std::string> rejected = {};
};

/// Searches both routes, then times their best beside the untuned choice, which keeps its place
/// unless it is clearly beaten. Throws DeviceError if the untuned choice itself is rejected.
Outcome find_winner(const SearchSpace& space, const Prepare& prepare, double budget_s);

/// "cublaslt", or the name of the kernel that runs plans.
std::string_view backend_of(const Tuned& tuned, Kernel kernel = Kernel::kHopper);
/// The plan, or the rank of each layer's cuBLASLt candidate, such as "#0 | #3".
std::string describe(const Tuned& tuned, int layer_count);

}  // namespace tilepipe
