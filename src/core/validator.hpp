#pragma once

#include <algorithm>

#include "core/chain.hpp"
#include "core/quantized_weight.hpp"
#include "core/refuse.hpp"
#include "core/view.hpp"

namespace tilepipe {

inline constexpr double kMaxSpanElements = 0x1p60;

/// Checks one call's operands, each against `out`.
class Validator {
 public:
  Validator(std::string_view operation, DType dtype, Activation activation, const Matrix& out)
      : operation_(operation), out_(out) {
    if (dtype > DType::kFloat16 || activation > Activation::kSilu) {
      refuse(operation, "dtype {} or activation {} is not a known value", static_cast<int>(dtype),
             static_cast<int>(activation));
    }
    require_view("out", out);
    if (overlaps_itself(out)) {
      refuse(operation, "out is [{}, {}] with strides [{}, {}], but must not overlap itself",
             out.rows, out.columns, out.row_stride, out.column_stride);
    }
  }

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
    if (view.columns != inputs) {
      refuse(operation_, "{} is [{}, {}], but must be [out, {}] to take {}", name, view.rows,
             view.columns, inputs, source);
    }
  }

  void bias(std::string_view name, const std::optional<ConstVector>& bias,
            std::int64_t outputs) const {
    if (!bias) return;
    input(name, as_row(*bias));
    if (bias->size != outputs) {
      refuse(operation_, "{} has {} values, but must have {}, one for each row of its weight", name,
             bias->size, outputs);
    }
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
    if (stored.recipe > Recipe::kMxfp8 || stored.format > Fp8Format::kE5M2) {
      refuse(operation_, "recipe {} or format {} of {} is not a known value",
             static_cast<int>(stored.recipe), static_cast<int>(stored.format), name);
    }
    if (is_empty(weight) || count == 0) return;
    fmt::memory_buffer text;  // On the stack.
    fmt::format_to(fmt::appender(text), "the view of {}'s scales", name);
    const std::string_view label(text.data(), text.size());
    const std::int64_t bytes = bytes_per_scale(stored.recipe);
    require_view(label, scale_view(weight, scales), bytes);
    if (count > 1) require_view(label, {stored.data, count, 1, stored.matrix_stride}, bytes);
  }

  void require_view(std::string_view name, const ConstMatrix& view,
                    std::int64_t element_bytes = kElementBytes) const {
    if (std::min(view.rows, view.columns) < 0 || std::max(view.rows, view.columns) > kMaxExtent) {
      refuse(operation_, "{} is [{}, {}], but sizes must be from 0 to {}", name, view.rows,
             view.columns, kMaxExtent);
    }
    if (is_empty(view)) return;
    const double span =
        static_cast<double>(view.rows - 1) * static_cast<double>(view.row_stride) +
        static_cast<double>(view.columns - 1) * static_cast<double>(view.column_stride);
    if (std::min(view.row_stride, view.column_stride) < 0 || span > kMaxSpanElements) {
      refuse(operation_, "{} has strides [{}, {}], which must not be negative or overflow", name,
             view.row_stride, view.column_stride);
    }
    if (view.data == nullptr || reinterpret_cast<std::intptr_t>(view.data) % element_bytes != 0) {
      refuse(operation_, "{} starts at {}, but needs {} that is not null", name, view.data,
             element_bytes == 1   ? "an address"
             : element_bytes == 2 ? "an even address"
                                  : fmt::format("an address aligned to {} bytes", element_bytes));
    }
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

inline constexpr std::string_view kResultShape = "the shape of the result";

inline void require_apart_from_workspace(std::string_view operation, const Workspace& workspace,
                                         std::size_t bytes, std::string_view name,
                                         const ConstMatrix& view) {
  if (may_overlap({workspace.data, 1, static_cast<std::int64_t>(bytes) / kElementBytes}, view)) {
    refuse(operation, "the workspace (at {}) overlaps {} (at {}), but must be apart",
           workspace.data, name, view.data);
  }
}

}  // namespace tilepipe
