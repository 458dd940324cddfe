#pragma once

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "core/activation.hpp"
#include "core/chain.hpp"
#include "core/quantized_weight.hpp"
#include "core/refuse.hpp"
#include "core/view.hpp"

namespace tilepipe {

/// Checks a view of any rank, and returns whether it has elements.
template <std::size_t kRank>
bool require_strided(std::string_view operation, std::string_view name, const void* data,
                     const std::array<std::int64_t, kRank>& sizes,
                     const std::array<std::int64_t, kRank>& strides, std::int64_t element_bytes) {
  constexpr double kMaxSpanElements = 0x1p60;
  if (std::ranges::min(sizes) < 0 || std::ranges::max(sizes) > kMaxExtent) {
    refuse(operation, "{} is [{}], but sizes must be from 0 to {}", name, fmt::join(sizes, ", "),
           kMaxExtent);
  }
  if (std::ranges::min(sizes) == 0) return false;
  double span = 0;
  for (std::size_t i = 0; i < kRank; ++i)
    span += static_cast<double>(sizes[i] - 1) * static_cast<double>(strides[i]);
  if (std::ranges::min(strides) < 0 || span > kMaxSpanElements) {
    refuse(operation, "{} has strides [{}], which must not be negative or overflow", name,
           fmt::join(strides, ", "));
  }
  if (data == nullptr || reinterpret_cast<std::intptr_t>(data) % element_bytes != 0) {
    refuse(operation, "{} starts at {}, but needs {} that is not null", name, data,
           element_bytes == 1   ? "an address"
           : element_bytes == 2 ? "an even address"
                                : fmt::format("an address aligned to {} bytes", element_bytes));
  }
  return true;
}

inline void require_known(std::string_view operation, std::string_view name,
                          const ConstScales& scales) {
  if (!is_known(scales.recipe) || scales.format > Fp8Format::kE5M2) {
    refuse(operation, "recipe {} or format {} of {} is not a known value",
           static_cast<int>(scales.recipe), static_cast<int>(scales.format), name);
  }
  const FormatTraits format = traits(scales.recipe);
  const auto require = [&](bool holds, std::string_view field) {
    if (!holds) refuse(operation, "{} has a {} that {} does not take", name, field, format.name);
  };
  require(scales.format == Fp8Format::kE4M3 || format.code_type == CodeType::kFp8, "format");
  require(format.scale_type == ScaleType::kWide ? scales.scale_type <= WideType::kFloat32
                                                : scales.scale_type == WideType::kFloat32,
          "scale_type");
  require(scales.secondary.data == nullptr || format.has_zero_points || format.has_global_scale,
          "secondary array");
}

/// A weight's shape in values, for a check of that alone.
inline ConstMatrix shape_in_values(const ConstMatrix& weight,
                                   const std::optional<WeightScales>& scales) {
  return {nullptr, weight.rows, inputs_of(weight, scales)};
}

/// What messages call a block's tensors.
struct BlockNames {
  std::string_view up, gate, down, up_bias, gate_bias, down_bias;
};

/// Checks one call's operands, each against `out`.
class Validator {
 public:
  Validator(std::string_view operation, DType dtype, Activation activation, const Matrix& out)
      : operation_(operation), out_(out) {
    if (dtype > DType::kFloat16 || !is_known(activation)) {
      refuse(operation, "dtype {} or activation {} is not a known value", static_cast<int>(dtype),
             static_cast<int>(activation));
    }
    require_view("out", out);
    if (overlaps_itself(out)) {
      refuse(operation, "out is [{}, {}] with strides [{}, {}], but must not overlap itself",
             out.rows, out.columns, out.row_stride, out.column_stride);
    }
  }

  [[nodiscard]] std::string_view operation() const { return operation_; }

  void input(std::string_view name, const ConstMatrix& view, bool may_be_out = false) const {
    require_view(name, view);
    if (!may_be_out || !is_same_view(view, out_)) apart(name, view);
  }

  void apart(std::string_view name, const ConstMatrix& view) const {
    if (may_overlap(view, out_)) {
      refuse(operation_,
             "out (at {}) overlaps {} (at {}); out may be x or residual itself, and must be apart "
             "from everything else",
             out_.data, name, view.data);
    }
  }

  void weight(std::string_view name, const ConstMatrix& view,
              const std::optional<WeightScales>& scales) const {
    if (!scales) return input(name, view);
    require_view(name, view, 1);
    require_scales(name, view, *scales);
    for (const ConstMatrix& memory : memory_of(view, scales)) apart(name, memory);
  }

  void weight(std::string_view name, const ConstMatrix& view,
              const std::optional<WeightScales>& scales, std::string_view source,
              std::int64_t inputs) const {
    weight(name, view, scales);
    if (inputs_of(view, scales) != inputs) {
      refuse(operation_, "{} is [{}, {}], but must be [out, {}] to take {}", name, view.rows,
             inputs_of(view, scales), inputs, source);
    }
  }

  void vector(std::string_view name, const std::optional<ConstVector>& values, std::int64_t size,
              std::string_view each = "row of its weight") const {
    if (!values) return;
    input(name, as_row(*values));
    if (values->size != size) {
      refuse(operation_, "{} has {} values, but must have {}, one for each {}", name, values->size,
             size, each);
    }
  }

  void eps(std::string_view name, float value) const {
    if (!std::isfinite(value) || value < 0)
      refuse(operation_, "{} is {}, but must be finite and not negative", name, value);
  }

  void clamp(const GateClamp& clamp) const {
    const auto& [limit, alpha, up_offset] = clamp;
    if (limit > 0 && std::isnormal(alpha) && alpha > 0 && std::isfinite(up_offset)) return;
    refuse(operation_,
           "limit is {}, alpha {} and up_offset {}, but the first two must be positive and the "
           "last two finite",
           limit, alpha, up_offset);
  }

  /// The two layers of a block that takes the `inputs` columns of `source`.
  [[nodiscard]] std::array<Layer, 2> block(const Mlp& mlp, const BlockNames& names,
                                           std::string_view source, std::int64_t inputs) const {
    const Layer first{mlp.up,
                      mlp.gate,
                      mlp.up_bias,
                      mlp.gate_bias,
                      mlp.activation,
                      weight_scales(mlp.up_scales, mlp.up),
                      weight_scales(mlp.gate_scales, mlp.gate.value_or(mlp.up)),
                      mlp.clamp};
    const Layer second{.weight = mlp.down,
                       .bias = mlp.down_bias,
                       .scales = weight_scales(mlp.down_scales, mlp.down)};
    weight(names.up, mlp.up, first.scales, source, inputs);
    weight(names.down, mlp.down, second.scales, "the output of up", mlp.up.rows);
    clamp(mlp.clamp);
    if (mlp.gate) {
      weight(names.gate, *mlp.gate, first.gate_scales);
      shape(names.gate, shape_in_values(*mlp.gate, first.gate_scales), mlp.up.rows, inputs,
            "the shape of up");
    } else if (mlp.gate_bias || mlp.gate_scales || mlp.clamp != GateClamp{}) {
      refuse(operation_, "{} was given, but needs a gate",
             mlp.gate_bias     ? names.gate_bias
             : mlp.gate_scales ? "gate_scales"
                               : "limit, alpha or up_offset");
    }
    vector(names.up_bias, mlp.up_bias, mlp.up.rows);
    vector(names.gate_bias, mlp.gate_bias, mlp.up.rows);
    vector(names.down_bias, mlp.down_bias, mlp.down.rows);
    return {first, second};
  }

  /// `out` and the residual, if there is one, have this shape.
  void result(std::int64_t rows, std::int64_t columns,
              const std::optional<ConstMatrix>& residual = std::nullopt) const {
    constexpr std::string_view kBecause = "the shape of the result";
    if (residual) {
      input("residual", *residual, /*may_be_out=*/true);
      shape("residual", *residual, rows, columns, kBecause);
    }
    shape("out", out_, rows, columns, kBecause);
  }

  void shape(std::string_view name, const ConstMatrix& view, std::int64_t rows,
             std::int64_t columns, std::string_view because) const {
    if (view.rows != rows || view.columns != columns) {
      refuse(operation_, "{} is [{}, {}], but must be [{}, {}], {}", name, view.rows, view.columns,
             rows, columns, because);
    }
  }

  /// The scales of `count` valid weights.
  void require_scales(std::string_view name, const ConstMatrix& weight, const WeightScales& scales,
                      std::int64_t count = 1) const {
    const ConstScales& stored = scales.scales;
    require_known(operation_, name, stored);
    if (is_empty(weight) || count == 0) return;
    fmt::memory_buffer text;  // On the stack.
    fmt::format_to(fmt::appender(text), "the view of {}'s scales", name);
    const auto require_stack = [&](const ConstMatrix& first, std::int64_t stride,
                                   std::int64_t bytes) {
      require_view({text.data(), text.size()}, first, bytes);
      // The decode kernel steps from row to row, and along a row, in 32 bits.
      constexpr std::int64_t kStepLimit = 1 << 29;
      const std::int64_t step = std::max(first.rows > 1 ? first.row_stride : 0,
                                         first.columns > 1 ? first.column_stride : 0);
      if (traits(stored.recipe).bits == 4 && step >= kStepLimit) {
        refuse(operation_, "{} has a stride of {}, but must stay under {}", fmt::to_string(text),
               step, kStepLimit);
      }
      if (count > 1)
        require_view({text.data(), text.size()}, {first.data, count, 1, stride}, bytes);
    };
    require_stack(scale_view(weight, scales), stored.matrix_stride, bytes_per_scale(stored));
    const ConstMatrix secondary = secondary_view(weight, scales);
    if (is_empty(secondary)) return;
    fmt::format_to(fmt::appender(text), ".secondary");
    require_stack(secondary, stored.secondary.matrix_stride,
                  traits(stored.recipe).secondary_bytes());
  }

  void require_view(std::string_view name, const ConstMatrix& view,
                    std::int64_t element_bytes = kElementBytes) const {
    require_strided<2>(operation_, name, view.data, {view.rows, view.columns},
                       {view.row_stride, view.column_stride}, element_bytes);
  }

 private:
  std::string_view operation_;
  ConstMatrix out_;
};

/// The scales of `weights[index]`, in a call that gives none or one for each.
inline std::optional<WeightScales> scales_at(std::string_view operation,
                                             std::span<const std::optional<ConstScales>> scales,
                                             std::span<const ConstMatrix> weights,
                                             std::size_t index) {
  if (scales.empty()) return std::nullopt;
  if (scales.size() != weights.size()) {
    refuse(operation, "scales has {} entries, but must have none or {}, one for each weight",
           scales.size(), weights.size());
  }
  return weight_scales(scales[index], weights[index]);
}

/// Calls `visit(name, view)` for all the memory that the chain reads or writes.
void for_each_view(const Chain& chain, const auto& visit) {
  visit("x", chain.x);
  visit("out", chain.out);
  if (chain.norm) visit("norm_weight", as_row(chain.norm->weight));
  if (chain.residual) visit("residual", *chain.residual);
  for (const Layer& layer : chain.layers()) {
    for (const ConstMatrix& memory : memory_of(layer.weight, layer.scales))
      visit("a weight", memory);
    if (layer.gate) {
      for (const ConstMatrix& memory : memory_of(*layer.gate, layer.gate_scales))
        visit("gate", memory);
    }
    if (layer.bias) visit("a bias", as_row(*layer.bias));
    if (layer.gate_bias) visit("gate_bias", as_row(*layer.gate_bias));
  }
}

inline void require_workspace(std::string_view operation, const Workspace& workspace,
                              std::size_t needed) {
  if (workspace.data != nullptr && workspace.bytes >= needed) return;
  refuse(operation, "the workspace has {} bytes at {}, but must have at least {}", workspace.bytes,
         workspace.data, needed);
}

inline void require_apart_from_workspace(std::string_view operation, const Workspace& workspace,
                                         std::size_t bytes, std::string_view name,
                                         const ConstMatrix& view) {
  if (may_overlap({workspace.data, 1, static_cast<std::int64_t>(bytes) / kElementBytes}, view)) {
    refuse(operation, "the workspace (at {}) overlaps {} (at {}), but must be apart",
           workspace.data, name, view.data);
  }
}

}  // namespace tilepipe
