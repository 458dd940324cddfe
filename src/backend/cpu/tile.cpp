#include "backend/cpu/tile.hpp"

#include <Eigen/Core>
#include <algorithm>
#include <array>
#include <functional>
#include <limits>

#include "backend/cpu/rows.hpp"
#include "backend/cpu/widen.hpp"
#include "core/activation.hpp"
#include "core/number_format.hpp"
#include "core/scales.hpp"
#include "core/view.hpp"

namespace tilepipe::cpu {
namespace {

std::size_t slice_columns(const Schedule& schedule) {
  return std::size_t{Tile::kSliceBlocks} * schedule.block_k;
}

}  // namespace

Tile::Tile(const LaunchRequest& request)
    : request_(request),
      inputs_(request.schedule.token_box_rows * slice_columns(request.schedule)),
      weights_(kMaxTileWidth * slice_columns(request.schedule)) {}

void Tile::find_operands() {
  first_row_ = work_.first_row;
  if (request_.groups != nullptr) {
    const Chain& group = request_.groups->chains[work_.weight];
    layer_ = group.layers().front();
    input_ = group.x;
    output_ = group.out;
    return;
  }
  input_ = request_.bound.input(layer_index());
  output_ = request_.bound.outputs[layer_index()];
  if (request_.experts != nullptr) {
    layer_ = request_.experts->operands.layer_of(work_.weight, layer_index());
    token_of_row_ = layer_index() == 0 ? request_.experts->schedule.routing.token_of_row : nullptr;
  } else {
    layer_ = request_.bound.chain.layers()[layer_index()];
    first_row_ = work_.row_tile * request_.schedule.tile_tokens;
  }
}

void Tile::begin(const Task& work) {
  const StageSchedule& stage = request_.schedule.stages[work.stage];
  work_ = work;
  first_column_ = work.column_tile * stage.tile_columns.value;
  find_operands();
  loop_ = traits(layer_.main_loop());
  columns_ =
      std::min(stage.tile_columns.value, static_cast<int>(layer_.weight.rows) - first_column_);
  width_ = layer_.gate ? 2 * columns_ : columns_;
  const bool is_last = layer_index() + 1 == request_.bound.chain.layer_count;
  addend_count_ = is_last ? request_.bound.addend_count() : 0;
  accumulators_.assign(static_cast<std::size_t>(work.rows) * width_, 0.0F);
}

int Tile::token_of(int in_row) const {
  return token_of_row_ != nullptr ? token_of_row_[first_row_ + in_row] : first_row_ + in_row;
}

void Tile::widen_operands(int first, int depth) {
  const DType dtype = request_.bound.chain.dtype;
  for (int row = 0; row < work_.rows; ++row) {
    const Window window{token_of(row), first, 1, depth};
    float* target = inputs_.data() + std::ptrdiff_t{row} * depth;
    if (loop_.activation_type == ActivationType::kE4M3) {
      widen(Fp8Format::kE4M3, input_, window, target);
    } else {
      widen(dtype, input_, window, target);
    }
  }
  const Window window{first_column_, first, columns_, depth};
  if (layer_.gate)
    widen_weight(dtype, *layer_.gate, layer_.gate_scales, loop_.widens_weights(), window,
                 weights_.data());
  widen_weight(dtype, layer_.weight, layer_.scales, loop_.widens_weights(), window,
               weights_.data() + std::ptrdiff_t{width_ - columns_} * depth);
}

void Tile::multiply(int k_begin, int k_end) {
  const bool is_scaled = loop_.quantizes_activations();
  const int step = is_scaled ? 1 : k_end - k_begin;
  const int block = request_.schedule.block_k;
  for (int k = k_begin; k < k_end; k += step) {
    const int depth = std::min((k + step) * block, static_cast<int>(input_.columns)) - k * block;
    widen_operands(k * block, depth);
    if (is_scaled) block_product_.assign(accumulators_.size(), 0.0F);
    // Eigen's blocked product adds in an order that depends on the tile's shape. This one does not.
    Eigen::Map<Floats>((is_scaled ? block_product_ : accumulators_).data(), work_.rows, width_)
        .noalias() +=
        Eigen::Map<Floats>(inputs_.data(), work_.rows, depth)
            .lazyProduct(Eigen::Map<Floats>(weights_.data(), width_, depth).transpose());
    if (is_scaled) add_scaled_block(k);
  }
}

bool Tile::has_row_scales(int in_width) const {
  const auto& weight = in_width < width_ - columns_ ? layer_.gate_scales : layer_.scales;
  return weight && !loop_.widens_weights() && traits(weight->scales.recipe).is_per_row();
}

float Tile::weight_scale(int in_width, int k) const {
  const auto& weight = in_width < width_ - columns_ ? layer_.gate_scales : layer_.scales;
  return fp8::scale_of(*weight, first_column_ + in_width % columns_, k);
}

void Tile::add_scaled_block(int k_block) {
  std::array<float, kMaxTileWidth> weight_scales{};
  for (int index = 0; index < width_; ++index)
    weight_scales[index] = has_row_scales(index) ? 1 : weight_scale(index, k_block * loop_.block_k);
  const TokenScales tokens = request_.bound.input_scales(layer_index());
  std::size_t at = 0;
  for (int row = 0; row < work_.rows; ++row) {
    const float token_scale =
        tokens.data[k_block * tokens.stride + std::int64_t{token_of(row)} * tokens.token_stride];
    for (int index = 0; index < width_; ++index, ++at)
      accumulators_[at] += token_scale * weight_scales[index] * block_product_[at];
  }
}

float Tile::scaled_accumulator(std::int64_t in_row, int in_width) const {
  const float sum = accumulators_[in_row * width_ + in_width];
  return has_row_scales(in_width) ? sum * weight_scale(in_width, 0) : sum;
}

float* Tile::partial(int split) const {
  return request_.bound.partials + partial_offset(request_.schedule, work_, split);
}

void Tile::add_partial(int split) {
  std::transform(accumulators_.begin(), accumulators_.end(), partial(split), accumulators_.begin(),
                 std::plus<>());
}

void Tile::fill_with_nan() {
  std::fill(accumulators_.begin(), accumulators_.end(), std::numeric_limits<float>::quiet_NaN());
  addend_count_ = 0;
}

void Tile::store_partial() const {
  std::copy(accumulators_.begin(), accumulators_.end(), partial(work_.split));
}

float Tile::output_at(std::int64_t in_row, int in_column) const {
  const DType dtype = request_.bound.chain.dtype;
  const std::int64_t column = first_column_ + in_column;
  const auto bias_of = [&](const std::optional<ConstVector>& bias) {
    return bias ? to_float(dtype, *element(as_row(*bias), 0, column)) : 0.0F;
  };
  float value = scaled_accumulator(in_row, width_ - columns_ + in_column) + bias_of(layer_.bias);
  for (int index = 0; index < addend_count_; ++index) {
    value +=
        to_float(dtype, *element(request_.bound.addend(index).values, first_row_ + in_row, column));
  }
  if (!layer_.gate) return activate(layer_.activation, value);
  float gate = scaled_accumulator(in_row, in_column) + bias_of(layer_.gate_bias);
  ClampSteps{layer_.clamp}.apply(gate, value);
  return value * activate(layer_.activation, gate);
}

void Tile::store_output() const {
  const Outlet own{.values = output_, .scales = request_.bound.output_scales[layer_index()]};
  const auto linked = request_.bound.outlets(layer_index());
  std::array<float, kMaxTileWidth> values{};
  for (std::int64_t in_row = 0; in_row < work_.rows; ++in_row) {
    for (int in_column = 0; in_column < columns_; ++in_column)
      values[in_column] = output_at(in_row, in_column);
    for (const Outlet& outlet : linked.empty() ? std::span(&own, 1) : linked) {
      const int offset = first_column_ - outlet.first_column;
      const int begin = std::max(0, -offset);
      const std::int64_t end = smaller(outlet.values.columns - offset, columns_);
      if (begin >= end) continue;
      store_token_row(std::span(values).subspan(begin, end - begin), request_.bound.chain.dtype,
                      outlet.values, outlet.scales, first_row_ + in_row, offset + begin);
    }
  }
}

}  // namespace tilepipe::cpu
