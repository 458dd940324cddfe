#include "checkpoint/router.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>

#include "tilepipe/errors.hpp"

namespace tilepipe::checkpoint {
namespace {

double logit_of(const float* row, std::span<const float> x) {
  const float logit = std::inner_product(x.begin(), x.end(), row, 0.0F);
  if (!std::isfinite(logit))
    throw InvalidArgument("the router's scores for this input overflow FP32");
  return logit;
}

double sigmoid(double logit) {
  return 1 / (1 + std::exp(-logit));
}

std::vector<double> scores_of(std::vector<double> values, Score score) {
  const double peak = std::ranges::max(values);
  double total = 0;
  for (const double logit : values) total += std::exp(logit - peak);
  for (double& value : values) {
    const double softplus = std::max(value, 0.0) + std::log1p(std::exp(-std::abs(value)));
    if (score == Score::kSoftmax) {
      value = std::exp(value - peak) / total;
    } else {
      value = score == Score::kSigmoid ? sigmoid(value) : std::sqrt(softplus);
    }
  }
  return values;
}

/// The indices, from that of the largest value down.
std::vector<int> ranking(const std::vector<double>& values) {
  std::vector<int> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int index) { return values[index]; });
  return order;
}

void drop_weak_groups(std::vector<double>& merits, const RouterRule& rule) {
  const std::int64_t size = std::ssize(merits) / rule.groups;
  std::vector<double> totals;
  for (auto first = merits.begin(); first != merits.end(); first += size) {
    std::vector<double> best(rule.group_leaders);
    std::partial_sort_copy(first, first + size, best.begin(), best.end(), std::greater());
    totals.push_back(std::accumulate(best.begin(), best.end(), 0.0));
  }
  const std::vector<int> order = ranking(totals);
  for (const int group : std::span(order).subspan(rule.top_groups))
    std::fill_n(merits.begin() + group * size, size, -std::numeric_limits<double>::infinity());
}

}  // namespace

TokenRoute route_token(const HostRouter& router, std::span<const float> x) {
  const RouterRule& rule = router.rule;
  std::vector<double> logits(router.weight.size() / x.size());
  for (std::size_t expert = 0; expert < logits.size(); ++expert) {
    logits[expert] = logit_of(&router.weight[expert * x.size()], x) +
                     (router.bias.empty() ? 0 : router.bias[expert]);
  }
  const std::vector<double> scores = scores_of(logits, rule.score);
  // Logits keep their order where scores saturate.
  const bool is_plain = router.choice_bias.empty() && rule.groups == 1;
  std::vector<double> merits = is_plain ? logits : scores;
  for (std::size_t expert = 0; expert < router.choice_bias.size(); ++expert)
    merits[expert] += router.choice_bias[expert];
  drop_weak_groups(merits, rule);

  TokenRoute route{.ids = ranking(merits), .shared_weight = rule.shared_scale};
  route.ids.resize(rule.top_k);
  double total = 1e-20;
  for (const int id : route.ids) total += scores[id];
  for (const int id : route.ids) {
    const double share = rule.normalises ? scores[id] / total : scores[id];
    route.weights.push_back(static_cast<float>(share * rule.scale));
  }
  if (!router.shared_gate.empty())
    route.shared_weight *= static_cast<float>(sigmoid(logit_of(router.shared_gate.data(), x)));
  return route;
}

}  // namespace tilepipe::checkpoint
