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

}  // namespace

Chain make_chain(const MlpArguments& arguments, std::string_view operation) {
  const auto& [dtype, x, up, down, activation, gate, up_bias, gate_bias, down_bias, residual, out,
               norm_weight, norm_eps, up_scales, gate_scales, down_scales] = arguments;
  const Validator check(operation, dtype, activation, out);
  check.input("x", x, /*may_be_out=*/true);
  const Layer first{up,
                    gate,
                    up_bias,
                    gate_bias,
                    activation,
                    weight_scales(up_scales, up),
                    weight_scales(gate_scales, gate.value_or(up))};
  const Layer second{.weight = down, .bias = down_bias, .scales = weight_scales(down_scales, down)};
  check.weight("up", up, first.scales, "x", x.columns);
  check.weight("down", down, second.scales, "the output of up", up.rows);
  if (gate) {
    check.weight("gate", *gate, first.gate_scales);
    check.shape("gate", *gate, up.rows, up.columns, "the shape of up");
  } else if (gate_bias || gate_scales) {
    refuse(operation, "{} was given, but needs a gate", gate_bias ? "gate_bias" : "gate_scales");
  }
  check.bias("up_bias", up_bias, up.rows);
  check.bias("gate_bias", gate_bias, up.rows);
  check.bias("down_bias", down_bias, down.rows);
  if (residual) {
    check.input("residual", *residual, /*may_be_out=*/true);
    check.shape("residual", *residual, x.rows, down.rows, kResultShape);
  }
  if (norm_weight) {
    check.input("norm_weight", as_row(*norm_weight));
    if (norm_weight->size != x.columns) {
      refuse(operation, "norm_weight has {} values, but must have {}, one for each column of x",
             norm_weight->size, x.columns);
    }
  }
  if (!std::isfinite(norm_eps) || norm_eps < 0)
    refuse(operation, "norm_eps is {}, but must be finite and not negative", norm_eps);
  check.shape("out", out, x.rows, down.rows, kResultShape);
  return {operation, dtype, x, {first, second}, 2, residual, out, norm_weight, norm_eps};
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
  check.shape("out", out, x.rows, weights.back().rows, kResultShape);
  return chain;
}

void validate_tensors(std::string_view operation, const ConstMatrix& x,
                      const std::optional<ConstMatrix>& residual, const Matrix& out,
                      std::int64_t inputs, std::int64_t outputs) {
  const Validator check(operation, DType::kBFloat16, Activation::kIdentity, out);
  check.input("x", x, /*may_be_out=*/true);
  check.shape("x", x, x.rows, inputs, "as wide as the first weight's input");
  if (residual) {
    check.input("residual", *residual, /*may_be_out=*/true);
    check.shape("residual", *residual, x.rows, outputs, kResultShape);
  }
  check.shape("out", out, x.rows, outputs, kResultShape);
}

void validate(std::string_view operation, const Options& options) {
  if (options.scheduler > Scheduler::kDynamic || options.kernel > Kernel::kPortable) {
    refuse(operation, "scheduler {} or kernel {} is not a known value",
           static_cast<int>(options.scheduler), static_cast<int>(options.kernel));
  }
  if (options.max_sms && *options.max_sms < 1) {
    refuse(operation, "max_sms is {}, but must be at least 1", *options.max_sms);
  }
  if (!std::isfinite(options.timeout_s) || options.timeout_s <= 0) {
    refuse(operation, "timeout_s is {}, but must be positive and finite", options.timeout_s);
  }
}

void validate_workspace(const Chain& chain, const Workspace& workspace, std::size_t needed) {
  if (needed == 0) return;
  if (workspace.data == nullptr || workspace.bytes < needed) {
    refuse(chain.operation, "the workspace has {} bytes at {}, but must have at least {}",
           workspace.bytes, workspace.data, needed);
  }
  const auto require_apart = [&](std::string_view name, const ConstMatrix& view) {
    require_apart_from_workspace(chain.operation, workspace, needed, name, view);
  };
  require_apart("x", chain.x);
  require_apart("out", chain.out);
  if (chain.norm_weight) require_apart("norm_weight", as_row(*chain.norm_weight));
  if (chain.residual) require_apart("residual", *chain.residual);
  for (const Layer& layer : chain.layers()) {
    for (const ConstMatrix& memory : memory_of(layer.weight, layer.scales))
      require_apart("a weight", memory);
    if (layer.gate) {
      for (const ConstMatrix& memory : memory_of(*layer.gate, layer.gate_scales))
        require_apart("gate", memory);
    }
    if (layer.bias) require_apart("a bias", as_row(*layer.bias));
    if (layer.gate_bias) require_apart("gate_bias", as_row(*layer.gate_bias));
  }
}

}  // namespace tilepipe
