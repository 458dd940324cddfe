#include "backend/cpu/router.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "backend/cpu/rows.hpp"
#include "core/number_format.hpp"
#include "core/view.hpp"

namespace tilepipe::cpu {
namespace {

std::vector<float> scores_of(const ExpertChoice& choice, int token) {
  const float* logits = choice.logits.data + token * choice.logits.stride;
  std::vector<float> scores(logits, logits + choice.experts);
  if (choice.scoring == Scoring::kSigmoid) {
    std::ranges::transform(scores, scores.begin(), sigmoid);
    return scores;
  }
  const float peak = std::ranges::max(scores);
  for (float& score : scores) score = std::exp(score - peak);
  const float total = std::reduce(scores.begin(), scores.end());
  for (float& score : scores) score /= total;
  return scores;
}

/// The indices of the keys, from the largest on. Equal ones keep their order.
std::vector<int> ranked(std::span<const std::uint32_t> keys) {
  std::vector<int> order(keys.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int index) { return keys[index]; });
  return order;
}

void keep_top_groups(const ExpertChoice& choice, std::span<std::uint32_t> keys) {
  const int size = choice.group_size.value;
  const auto members = [&](int group) { return keys.subspan(std::size_t{1} * group * size, size); };
  std::vector<std::uint32_t> group_keys;
  for (int group = 0; group < choice.groups; ++group) {
    const std::vector<int> order = ranked(members(group));
    const auto score = [&](int place) { return score_of(members(group)[order[place]]); };
    group_keys.push_back(rank_key(choice.adds_runner_up() ? score(0) + score(1) : score(0)));
  }
  const std::vector<int> order = ranked(group_keys);
  for (const int group : std::span(order).subspan(choice.top_groups))
    std::ranges::fill(members(group), 0);
}

}  // namespace

float sigmoid(float logit) {
  return 1 / (1 + std::exp(-logit));
}

void multiply(const LogitProduct& product) {
  const auto at = [&](const ConstMatrix& view, std::int64_t row, std::int64_t column) {
    return to_float(product.dtype, *element(view, row, column));
  };
  for (std::int64_t token = 0; token < product.x.rows; ++token) {
    for (std::int64_t row = 0; row < product.weight.rows; ++row) {
      float sum = 0;
      for (std::int64_t k = 0; k < product.x.columns; ++k)
        sum += at(product.x, token, k) * at(product.weight, row, k);
      if (product.bias.data != nullptr) sum += at(as_row(product.bias), 0, row);
      product.out.data[token * product.out.stride + row] = sum;
    }
  }
}

void choose_experts(const ExpertChoice& choice, int token, bool is_poisoned) {
  const std::vector<float> scores =
      is_poisoned ? std::vector(choice.experts, std::numeric_limits<float>::quiet_NaN())
                  : scores_of(choice, token);
  const ConstMatrix biases = as_row(choice.bias);
  std::vector<std::uint32_t> keys;
  for (int id = 0; id < choice.experts; ++id) {
    const float bias = biases.data == nullptr ? 0
                       : choice.has_fp32_bias ? *element<float>(biases, 0, id)
                                              : to_float(choice.dtype, *element(biases, 0, id));
    keys.push_back(rank_key(scores[id] + bias));
  }
  if (choice.top_groups < choice.groups) keep_top_groups(choice, keys);

  const std::vector<int> order = ranked(keys);
  const std::int64_t first = std::int64_t{token} * choice.top_k;
  float total = 0;
  for (int place = 0; place < choice.top_k; ++place) total += scores[order[place]];
  for (int place = 0; place < choice.top_k; ++place) {
    choice.ids[first + place] = order[place];
    choice.weights[first + place] = scores[order[place]] / choice.divisor(total) * choice.scale;
  }
}

void add_gated(const GatedSum& sum) {
  std::vector<float> values(sum.out.columns);
  for (std::int64_t token = 0; token < sum.out.rows; ++token) {
    const float share = sigmoid(sum.logits.data[token * sum.logits.stride]);
    for (std::int64_t i = 0; i < sum.out.columns; ++i) {
      values[i] = to_float(sum.dtype, *element(sum.out, token, i)) +
                  share * to_float(sum.dtype, *element(sum.addend, token, i));
    }
    store_token_row(values, sum.dtype, sum.out, {}, token, 0);
  }
}

}  // namespace tilepipe::cpu
