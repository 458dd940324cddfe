// The checks of quantised weights on one device. No width is a multiple of a block of scales.
#include <fmt/format.h>

#include <algorithm>

#include "backend/backend.hpp"
#include "selftest_suite.hpp"

namespace tilepipe::cli {
namespace {

constexpr const char* kDequantizes = "this route dequantises the weights";

/// Every recipe, and those with blocks of scales in the second encoding too.
std::vector<Quantization> checked_kinds() {
  std::vector<Quantization> kinds;
  for (const Recipe recipe : kRecipes) {
    kinds.push_back({recipe});
    if (traits(recipe).bits == 8 && traits(recipe).block_columns != kWhole)
      kinds.push_back({recipe, Fp8Format::kE5M2});
  }
  return kinds;
}

/// Throws WrongResult, or raises the verdict's error to this candidate's.
void judge(const Candidate& candidate, std::string_view what, Verdict& verdict) try {
  verdict.relative_error = std::max(verdict.relative_error, checked_error(candidate));
} catch (const WrongResult& wrong) {
  throw WrongResult(fmt::format("with {}, {}", what, wrong.what()));
}

Verdict with_token_counts(const Execution& execution, const BlockSpec& spec,
                          const std::vector<std::int64_t>& counts) {
  Verdict verdict{.fallback_reason = takes_quantized(execution) ? "" : kDequantizes};
  for (const std::int64_t tokens : counts) {
    BlockSpec sized = spec;
    sized.shape.tokens = tokens;
    Harness harness(random_operation(execution.device, sized));
    judge(harness.record(execution.options), fmt::format("{} tokens", tokens), verdict);
  }
  return verdict;
}

/// Any of the first plans may be what the tuner picks.
Verdict with_other_plans(const Execution& execution, const BlockSpec& spec, int count) {
  if (!takes_quantized(execution)) return {.why_skipped = kDequantizes};
  Harness harness(random_operation(execution.device, spec));
  Verdict verdict;
  for (const Plan& plan : ranked_plans(spec.shape, plan_target(execution), count))
    judge(harness.record_choice(execution.options, plan), describe(plan), verdict);
  return verdict;
}

/// A tile that is read before its scales are published then holds NaN.
Verdict with_late_tiles(const Execution& execution, const BlockSpec& spec) {
  if (!takes_quantized(execution)) return {.why_skipped = kDequantizes};
  Harness harness(random_operation(execution.device, spec));
  const Plan plan = harness.describe(execution.options).route.plan.value_or(Plan{});
  Verdict verdict;
  judge(harness.record(execution.options, {.plan = plan, .probe = kLateTiles}), describe(plan),
        verdict);
  return verdict;
}

}  // namespace

Suite quantized_suite(Device device, const Options& options) {
  const Execution execution{.device = device, .options = options};
  const auto size = [device](int on_gpu, int on_cpu) { return device.is_cpu() ? on_cpu : on_gpu; };
  Suite suite{"quantised weights", {{device}}};
  for (const Quantization kind : checked_kinds()) {
    const auto add = [&](const char* row, std::function<Verdict()> run) {
      suite.checks.push_back({row, precision_name({.quantization = kind}), std::move(run)});
    };
    const auto add_once = [&](const char* row, const BlockSpec& spec) {
      add(row,
          [=] { return with_token_counts(execution, quantized(spec, kind), {spec.shape.tokens}); });
    };
    const auto gated = [=](int tokens) {
      return quantized(gated_block(tokens, size(1104, 144), size(4176, 272)), kind);
    };
    add("token counts", [=] {
      return with_token_counts(execution, gated(1), {1, 16, size(129, 33), size(2100, 130)});
    });
    add("other plans",
        [=] { return with_other_plans(execution, gated(size(200, 9)), size(24, 3)); });
    add("late tiles", [=] { return with_late_tiles(execution, gated(size(300, 9))); });
    const int even = traits(kind.recipe).values_per_byte() - 1;
    add_once("odd widths, fp16",
             odd_block(size(300, 9), size(549, 133) + even, size(2085, 165) + even));
    add_once("chain", square_chain(size(300, 9), size(1040, 144), 3));
    add_once("experts", mixture(size(700, 9), size(1040, 144), size(576, 64), size(16, 3), 2));
  }
  return suite;
}

}  // namespace tilepipe::cli
