#include "core/chain.hpp"

#include <algorithm>
#include <cmath>

#include "core/refuse.hpp"
#include "core/validator.hpp"

namespace tilepipe {
namespace {

constexpr std::array<std::string_view, kMaxLayers> kWeightNames{
    "weights[0]", "weights[1]", "weights[2]", "weights[3]",
    "weights[4]", "weights[5]", "weights[6]", "weights[7]"};
constexpr BlockNames kMlpNames{"up", "gate", "down", "up_bias", "gate_bias", "down_bias"};

}  // namespace

Chain make_chain(const MlpArguments& arguments, std::string_view operation) {
  const auto& [dtype, x, up, down, activation, gate, up_bias, gate_bias, down_bias, residual, out,
               norm_weight, norm_eps, up_scales, gate_scales, down_scales, clamp] = arguments;
  const Validator check(operation, dtype, activation, out);
  check.input("x", x, /*may_be_out=*/true);
  const auto [first, second] = check.block({up, down, activation, gate, up_bias, gate_bias,
                                            down_bias, up_scales, gate_scales, down_scales, clamp},
                                           kMlpNames, "x", x.columns);
  check.vector("norm_weight", norm_weight, x.columns, "column of x");
  check.eps("norm_eps", norm_eps);
  check.result(x.rows, down.rows, residual);
  const auto norm = norm_weight ? std::optional(Norm{*norm_weight, norm_eps}) : std::nullopt;
  return {operation, dtype, x, {first, second}, 2, residual, out, norm};
}

Chain make_chain(const ChainArguments& arguments, std::string_view operation) {
  const auto& [dtype, x, weights, activation, out, scales] = arguments;
  if (weights.empty() || weights.size() > kMaxLayers) {
    refuse(operation, "got {} weights, but takes 1 to {}", weights.size(), kMaxLayers);
  }
  const Validator check(operation, dtype, activation, out);
  check.input("x", x, /*may_be_out=*/true);
  Chain chain{.operation = operation, .dtype = dtype, .x = x, .out = out};
  for (std::size_t i = 0; i < weights.size(); ++i) {
    const auto own_scales = scales_at(operation, scales, weights, i);
    check.weight(kWeightNames[i], weights[i], own_scales,
                 i == 0 ? "x" : "the output of the layer before",
                 i == 0 ? x.columns : weights[i - 1].rows);
    chain.layer_storage[chain.layer_count++] = {
        .weight = weights[i],
        .activation = i + 1 < weights.size() ? activation : Activation::kIdentity,
        .scales = own_scales};
  }
  check.result(x.rows, weights.back().rows);
  return chain;
}

void validate_tensors(std::string_view operation, const ConstMatrix& x,
                      const std::optional<ConstMatrix>& residual, const Matrix& out,
                      std::int64_t inputs, std::int64_t outputs) {
  const Validator check(operation, DType::kBFloat16, Activation::kIdentity, out);
  check.input("x", x, /*may_be_out=*/true);
  check.shape("x", x, x.rows, inputs, "as wide as the first weight's input");
  check.result(x.rows, outputs, residual);
}

void validate(std::string_view operation, const Options& options) {
  if (options.scheduler > Scheduler::kDynamic || options.kernel > Kernel::kDecode) {
    refuse(operation, "scheduler {} or kernel {} is not a known value",
           static_cast<int>(options.scheduler), static_cast<int>(options.kernel));
  }
  if (options.batch_invariant &&
      (options.kernel == Kernel::kDecode || options.kernel == Kernel::kCublasLt)) {
    refuse(
        operation,
        "batch_invariant is set, but kernel '{}' adds up a row differently at other token counts",
        name(options.kernel));
  }
  if (options.max_sms && *options.max_sms < 1) {
    refuse(operation, "max_sms is {}, but must be at least 1", *options.max_sms);
  }
  if (const auto& limit = options.timeout_s; limit && !(std::isfinite(*limit) && *limit > 0)) {
    refuse(operation, "timeout_s is {}, but must be positive and finite", *limit);
  }
  if (options.on_timeout > OnTimeout::kNan) {
    refuse(operation, "on_timeout {} is not a known value", static_cast<int>(options.on_timeout));
  }
}

void validate_workspace(const Chain& chain, const Workspace& workspace, std::size_t needed) {
  if (needed == 0) return;
  require_workspace(chain.operation, workspace, needed);
  for_each_view(chain, [&](std::string_view name, const ConstMatrix& view) {
    require_apart_from_workspace(chain.operation, workspace, needed, name, view);
  });
}

}  // namespace tilepipe
