#include "core/staging.hpp"

#include <algorithm>

#include "core/quantized_weight.hpp"
#include "core/view.hpp"

namespace tilepipe {
namespace {

/// A product over zero inputs is zero: drops the layers before it, and gives it one zero input.
void widen_empty_product(StagedChain& staged, Arena& arena) {
  Chain& chain = staged.chain;
  const auto layers = chain.layers();
  const auto empty = std::find_if(layers.rbegin(), layers.rend(),
                                  [](const Layer& layer) { return layer.weight.columns == 0; });
  if (empty == layers.rend()) return;
  std::rotate(layers.begin(), empty.base() - 1, layers.end());
  chain.layer_count = static_cast<int>(empty - layers.rbegin()) + 1;

  const auto zeros = [&](std::int64_t rows) {
    const Matrix target = arena.take_matrix(rows, 1);
    staged.before.push_back({{nullptr, rows, 1}, target});
    return target;
  };
  Layer& first = layers.front();
  chain.x = zeros(chain.x.rows);
  chain.norm_weight = std::nullopt;
  first.weight = zeros(first.weight.rows);
  if (first.gate) first.gate = first.weight;
}

void stage_quantized(ConstMatrix& weight, WeightScales& scales, std::vector<Copy>& copies,
                     Arena& arena) {
  if (!has_aligned_rows(weight, 1)) {
    copies.push_back({weight, arena.take_matrix(weight.rows, weight.columns, 1), 1});
    weight = copies.back().target;
  }
  if (has_readable_rows(scales.scales, 1)) return;
  const ConstMatrix source = scale_view(weight, scales);
  const Matrix target = take_scale_rows(arena, source.rows, source.columns);
  copies.push_back({source, target, 1});
  scales.scales = {Recipe::kMxfp8, scales.scales.format, target.data, target.row_stride, 1, 0};
}

}  // namespace

bool has_readable_rows(const ConstScales& scales, std::int64_t matrices) {
  return scales.recipe != Recipe::kMxfp8 ||
         (scales.column_stride == 1 && scales.row_stride % 4 == 0 &&
          (matrices == 1 || scales.matrix_stride % 4 == 0) &&
          reinterpret_cast<std::intptr_t>(scales.data) % 4 == 0);
}

Matrix take_scale_rows(Arena& arena, std::int64_t rows, std::int64_t columns) {
  const std::int64_t stride = round_up(columns, 4);
  return {arena.take(rows * stride), rows, columns, stride};
}

RowNorm take_row_pass(Arena& arena, const ConstMatrix& x, Precision precision) {
  if (precision != Precision::kFp8)
    return {.source = x, .target = arena.take_matrix(x.rows, x.columns)};
  return {.source = x,
          .target = arena.take_matrix(x.rows, x.columns, 1),
          .scales = take_token_scales(arena, x.rows, x.columns)};
}

bool is_read_transposed(const Layer& layer) {
  const auto only_transposed = [](const ConstMatrix& weight) {
    return !has_aligned_rows(weight) && has_aligned_rows(weight.transposed());
  };
  return !layer.scales && only_transposed(layer.weight) &&
         (!layer.gate || only_transposed(*layer.gate));
}

StagedChain stage_operands(const Chain& chain, Arena& arena) {
  StagedChain staged{chain};
  widen_empty_product(staged, arena);
  const auto copy_in = [&](ConstMatrix& view, bool always = false) {
    if (has_aligned_rows(view) && !always) return;
    const Matrix target = arena.take_matrix(view.rows, view.columns);
    staged.before.push_back({view, target});
    view = target;
  };

  Chain& result = staged.chain;
  if (!has_aligned_rows(chain.out) || chain.out.columns % kStoreUnit != 0) {
    result.out = arena.take_matrix(chain.out.rows, chain.out.columns);
    staged.after = Copy{result.out, chain.out};
  }
  const Precision precision = result.layers().front().precision();
  const bool has_row_pass = result.norm_weight || precision == Precision::kFp8;
  // That pass reads whole 16 bytes, which must not reach past the caller's tensors.
  const bool has_ragged_rows = has_row_pass && result.x.columns % kStoreUnit != 0;
  // With more layers, a row of x has been read in full before any of its output exists.
  copy_in(result.x,
          has_ragged_rows || (result.layer_count == 1 && may_overlap(result.x, chain.out)));
  if (has_row_pass) {
    RowNorm& pass = staged.norm.emplace(take_row_pass(arena, result.x, precision));
    result.x = pass.target;
    if (const auto& weight = result.norm_weight) {
      ConstMatrix row{weight->data, 1, weight->size, round_up(weight->size, kStoreUnit),
                      weight->stride};
      copy_in(row, has_ragged_rows);
      pass.weight = row.data;
      pass.eps = result.norm_eps;
    }
  }
  if (result.residual) copy_in(*result.residual);
  for (Layer& layer : result.layers()) {
    if (layer.scales) {
      stage_quantized(layer.weight, *layer.scales, staged.before, arena);
      if (layer.gate) stage_quantized(*layer.gate, *layer.gate_scales, staged.before, arena);
    } else if (!is_read_transposed(layer)) {
      copy_in(layer.weight);
      if (layer.gate) copy_in(*layer.gate);
    }
  }
  return staged;
}

}  // namespace tilepipe
