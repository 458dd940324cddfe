#include "program/staging.hpp"

#include <algorithm>
#include <utility>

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

  Layer& first = layers.front();
  chain.x = copy_in({nullptr, chain.x.rows, 1}, staged.before, arena);
  chain.norm = std::nullopt;
  first.weight = copy_in({nullptr, first.weight.rows, 1}, staged.before, arena);
  if (first.gate) first.gate = first.weight;
}

/// Copies `count` matrices, which lie `stride` apart, to consecutive rows of `all`.
void copy_stack(ConstMatrix source, int count, std::int64_t stride, const Matrix& all,
                std::int64_t element_bytes, std::vector<Copy>& copies) {
  if (stride == source.rows * source.row_stride) source.rows *= std::exchange(count, 1);
  Matrix target{all.data, source.rows, source.columns, all.row_stride};
  for (int matrix = 0; matrix < count; ++matrix) {
    copies.push_back({source, target, element_bytes});
    source.data = moved_by(source.data, stride * element_bytes);
    target.data =
        static_cast<std::byte*>(target.data) + source.rows * all.row_stride * element_bytes;
  }
}

}  // namespace

Matrix copy_in(const ConstMatrix& source, std::vector<Copy>& copies, Arena& arena) {
  return copies.emplace_back(Copy{source, arena.take_matrix(source.rows, source.columns)}).target;
}

ConstMatrix stage_rows(const ConstMatrix& view, std::vector<Copy>& copies, Arena& arena) {
  if (has_aligned_rows(view) && view.columns % kStoreUnit == 0) return view;
  return copy_in(view, copies, arena);
}

Norm stage_norm(Norm norm, std::vector<Copy>& copies, Arena& arena) {
  const auto [data, size, stride] = norm.weight;
  norm.weight = {
      stage_rows({data, 1, size, round_up(size, kStoreUnit), stride}, copies, arena).data, size};
  return norm;
}

std::optional<Copy> stage_output(Matrix& out, Arena& arena) {
  if (has_aligned_rows(out) && out.columns % kStoreUnit == 0) return std::nullopt;
  const Matrix given = std::exchange(out, arena.take_matrix(out.rows, out.columns));
  return Copy{out, given};
}

std::int64_t stage_weight(ConstMatrix& weight, std::int64_t element_bytes,
                          std::vector<Copy>& copies, Arena& arena, int count, std::int64_t stride) {
  if (has_aligned_rows(weight, element_bytes) && is_aligned_stack(count, stride, element_bytes))
    return stride;
  const Matrix all = arena.take_matrix(count * weight.rows, weight.columns, element_bytes);
  copy_stack(weight, count, stride, all, element_bytes, copies);
  weight = {all.data, weight.rows, weight.columns, all.row_stride};
  return weight.rows * all.row_stride;
}

void stage_weights(Layer& layer, std::vector<Copy>& copies, Arena& arena) {
  if (is_read_transposed(layer)) return;
  stage_weight(layer.weight, storage_bytes(layer.scales), copies, arena);
  if (layer.gate) stage_weight(*layer.gate, storage_bytes(layer.gate_scales), copies, arena);
}

RowNorm take_row_pass(Arena& arena, const ConstMatrix& x, MainLoop main_loop) {
  const MainLoopTraits loop = traits(main_loop);
  RowNorm pass{.source = x,
               .target = arena.take_matrix(x.rows, x.columns, loop.activation_bytes())};
  if (loop.quantizes_activations()) pass.scales = take_token_scales(arena, x.rows, x.columns);
  return pass;
}

StagedChain stage_operands(const Chain& chain, Arena& arena) {
  StagedChain staged{chain};
  widen_empty_product(staged, arena);
  const auto align = [&](ConstMatrix& view, bool always = false) {
    if (always || !has_aligned_rows(view)) view = copy_in(view, staged.before, arena);
  };

  Chain& result = staged.chain;
  staged.after = stage_output(result.out, arena);
  const MainLoop main_loop = result.layers().front().main_loop();
  const bool has_row_pass = result.norm || traits(main_loop).quantizes_activations();
  // That pass reads whole 16 bytes, which must not reach past the caller's tensors.
  const bool has_ragged_rows = has_row_pass && result.x.columns % kStoreUnit != 0;
  // With more layers, a row of x has been read in full before any of its output exists.
  align(result.x, has_ragged_rows || (result.layer_count == 1 && may_overlap(result.x, chain.out)));
  if (has_row_pass) {
    RowNorm& pass = staged.norm.emplace(take_row_pass(arena, result.x, main_loop));
    result.x = pass.target;
    if (result.norm) {
      pass.weight = stage_norm(*result.norm, staged.before, arena).weight.data;
      pass.eps = result.norm->eps;
      pass.offset = result.norm->offset;
    }
  }
  if (result.residual) align(*result.residual);
  for (Layer& layer : result.layers()) stage_weights(layer, staged.before, arena);
  return staged;
}

}  // namespace tilepipe
