// The checks of FP8 and MXFP8 weights on one device, in each recipe.
#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "api/backends.hpp"
#include "api/ragged_testbed.hpp"
#include "api/testbed.hpp"
#include "plan/machine.hpp"
#include "plan/planner.hpp"
#include "selftest_rig.hpp"
#include "selftest_suite.hpp"
#include "weight_format.hpp"

namespace tilepipe::cli {
namespace {

constexpr auto kCheckedKinds = std::to_array<Quantization>({{Recipe::kFp8Tensor},
                                                            {Recipe::kFp8Row},
                                                            {Recipe::kFp8Block},
                                                            {Recipe::kFp8Block, Fp8Format::kE5M2},
                                                            {Recipe::kMxfp8},
                                                            {Recipe::kMxfp8, Fp8Format::kE5M2}});

/// The checks of one kind of weight. No width is a multiple of a block of scales.
class QuantizedBench {
 public:
  QuantizedBench(Device device, Quantization kind, const Options& options)
      : execution_{.device = device, .options = options}, kind_(kind) {}

  [[nodiscard]] Verdict with_each_token_count() const {
    RandomBlock block(device(), gated(sized(2100, 130)));
    const Timer timer(device());
    Verdict verdict = as_routed();
    for (const std::int64_t tokens : {1, 16, sized(129, 33), sized(2100, 130)}) {
      Testbed testbed(block, timer, tokens);
      judge(testbed, testbed.record(execution_.options), fmt::format("{} tokens", tokens), verdict);
    }
    return verdict;
  }

  /// Any of them may be what the tuner picks.
  [[nodiscard]] Verdict with_other_plans() const {
    if (!takes_quantized(execution_)) return {.why_skipped = std::string(kDequantizes)};
    const BlockSpec spec = gated(sized(200, 9));
    RandomBlock block(device(), spec);
    const Timer timer(device());
    Testbed testbed(block, timer, spec.shape.tokens);
    Verdict verdict;
    const Machine machine = machine_for("", planned_sms(execution_));
    for (const Plan& plan : candidate_plans(spec.shape, machine, sized(24, 3))) {
      judge(testbed, testbed.record(execution_.options, plan), describe(plan), verdict);
    }
    return verdict;
  }

  /// A tile that is read before its scales are published then holds NaN.
  [[nodiscard]] Verdict with_late_tiles() const {
    if (!takes_quantized(execution_)) return {.why_skipped = std::string(kDequantizes)};
    const BlockSpec spec = gated(sized(300, 9));
    RandomBlock block(device(), spec);
    const Timer timer(device());
    Testbed testbed(block, timer, spec.shape.tokens);
    const Plan plan = route_of(testbed.chain(), execution_).plan.value_or(Plan{});
    const Probe late{.delayed_stage = 0, .delay_ns = 200'000};
    Verdict verdict;
    judge(testbed, testbed.record_probed(execution_.options, plan, late), describe(plan), verdict);
    return verdict;
  }

  [[nodiscard]] Verdict with_odd_widths() const {
    return once({.dtype = DType::kFloat16,
                 .shape = mlp_shape(sized(300, 9), sized(549, 133), sized(2085, 165),
                                    Activation::kGeluTanh, /*gated=*/false),
                 .biased = true});
  }

  [[nodiscard]] Verdict with_three_layers() const {
    const LayerShape last{sized(1040, 144), sized(1040, 144)};
    LayerShape inner = last;
    inner.activation = Activation::kRelu;
    return once({.shape = {sized(300, 9), 3, {inner, inner, last}}});
  }

  [[nodiscard]] Verdict with_experts() const {
    const ExpertShape shape{mlp_shape(sized(700, 9), sized(1040, 144), sized(576, 64),
                                      Activation::kSilu, /*gated=*/true),
                            sized(16, 3), 2};
    ExpertTestbed testbed(
        random_experts(device(), quantized(ExpertSpec{.shape = shape, .biased = true}, kind_)),
        execution_.options);
    Verdict verdict = as_routed();
    judge(testbed, testbed.record(execution_.options), "experts", verdict);
    return verdict;
  }

 private:
  static constexpr std::string_view kDequantizes = "this route dequantises the weights";

  [[nodiscard]] Device device() const { return execution_.device; }
  [[nodiscard]] int sized(int on_gpu, int on_cpu) const {
    return device().is_cpu() ? on_cpu : on_gpu;
  }

  [[nodiscard]] BlockSpec gated(std::int64_t tokens) const {
    const ChainShape shape =
        mlp_shape(tokens, sized(1104, 144), sized(4176, 272), Activation::kSilu, /*gated=*/true);
    return quantized(BlockSpec{.shape = shape, .biased = true, .residual = true}, kind_);
  }

  [[nodiscard]] Verdict as_routed() const {
    return {.fallback_reason = std::string(takes_quantized(execution_) ? "" : kDequantizes)};
  }

  [[nodiscard]] Verdict once(const BlockSpec& spec) const {
    RandomBlock block(device(), quantized(spec, kind_));
    const Timer timer(device());
    Testbed testbed(block, timer, spec.shape.tokens);
    Verdict verdict = as_routed();
    judge(testbed, testbed.record(execution_.options), fmt::format("{} tokens", spec.shape.tokens),
          verdict);
    return verdict;
  }

  /// Throws WrongResult, or raises the verdict's error to this recording's.
  template <typename AnyTestbed>
  static void judge(AnyTestbed& testbed, const Recording& recording, std::string_view what,
                    Verdict& verdict) {
    const double error = testbed.error_of(recording);
    check();
    if (!(error < testbed.error_limit())) {
      throw WrongResult(
          fmt::format("with {}, the relative error is {:.1e}, but must be under {:.1e}", what,
                      error, testbed.error_limit()));
    }
    verdict.relative_error = std::max(verdict.relative_error, error);
  }

  Execution execution_;
  Quantization kind_;
};

struct QuantizedCheck {
  std::string_view name;
  Verdict (QuantizedBench::*run)() const;
};

constexpr auto kQuantizedChecks = std::to_array<QuantizedCheck>({
    {"token counts", &QuantizedBench::with_each_token_count},
    {"other plans", &QuantizedBench::with_other_plans},
    {"late tiles", &QuantizedBench::with_late_tiles},
    {"odd widths, fp16", &QuantizedBench::with_odd_widths},
    {"chain", &QuantizedBench::with_three_layers},
    {"experts", &QuantizedBench::with_experts},
});

}  // namespace

Suite quantized_suite(Device device, const Options& options) {
  Suite suite{"quantised weights", {{device}}};
  for (const Quantization kind : kCheckedKinds) {
    const QuantizedBench bench(device, kind, options);
    for (const QuantizedCheck& row : kQuantizedChecks) {
      suite.checks.push_back({std::string(row.name), precision_name({.quantization = kind}),
                              [=] { return (bench.*row.run)(); }});
    }
  }
  return suite;
}

}  // namespace tilepipe::cli
