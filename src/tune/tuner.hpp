// The search for the fastest way to run a chain. It sees candidates only as recordings to time.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tune/cache.hpp"
#include "tune/timing.hpp"

namespace tilepipe {

/// Makes a candidate ready to time. It throws if the candidate cannot run or its result is wrong.
using Prepare = std::function<Recording(const Tuned&)>;

struct Contender {
  Tuned tuned;
  Recording recording;
};

/// Finds the fastest of many candidates by successive halving: a brief look at each, then ever
/// longer ones at the better half.
class Search {
 public:
  Search(Prepare prepare, int layer_count, Kernel kernel = Kernel::kHopper);

  /// Nothing if the candidate is rejected.
  std::optional<Contender> enter(const Tuned& candidate);

  /// Challengers are tried in order for half of the budget. Nothing if no contender could run.
  std::optional<Contender> fastest(std::optional<Contender> holder,
                                   std::span<const Tuned> challengers, double budget_s);

  /// Settles one layer after the other, since they run one after the other.
  std::optional<Contender> fastest_cublaslt(std::optional<Contender> holder, double budget_s);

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

struct Candidates {
  /// The untuned plan first. With none, the untuned route is cuBLASLt's first choice.
  std::vector<Plan> plans = {};
  bool cublaslt = true;
  int layer_count = 0;
  Kernel kernel = Kernel::kHopper;  ///< It runs the plans.
  /// The untuned route is cuBLASLt's first choice even with plans, so a plan must beat that.
  bool starts_from_cublaslt = false;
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

/// Searches both routes, then races their best against the untuned choice, which keeps its place
/// unless it is clearly beaten. Throws DeviceError if the untuned choice itself is rejected.
Outcome find_winner(const Candidates& candidates, const Prepare& prepare, double budget_s);

/// "cublaslt", or the name of the kernel that runs plans.
std::string_view backend_of(const Tuned& tuned, Kernel kernel = Kernel::kHopper);
/// The plan, or the rank of each layer's cuBLASLt candidate, such as "#0 | #3".
std::string describe(const Tuned& tuned, int layer_count);

}  // namespace tilepipe
