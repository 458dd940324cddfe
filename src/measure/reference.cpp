#include "measure/reference.hpp"

#include <Eigen/Core>
#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <map>
#include <numbers>
#include <numeric>
#include <utility>

#include "backend/cuda/measuring.hpp"
#include "core/activation.hpp"
#include "core/four_bit.hpp"
#include "core/number_format.hpp"
#include "core/view.hpp"

namespace tilepipe {
namespace {

constexpr std::int64_t kCheckedRows = 128;
/// Weight rows that are widened at a time, so that memory stays far below the layer's size.
constexpr std::int64_t kPanelRows = 256;

using Rows = std::vector<std::int64_t>;
using FloatMatrix = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

Rows row_range(std::int64_t first, std::int64_t count) {
  Rows rows(count);
  std::iota(rows.begin(), rows.end(), first);
  return rows;
}

Rows spread_rows(std::int64_t tokens) {
  if (tokens <= kCheckedRows) return row_range(0, tokens);
  Rows rows(kCheckedRows);
  for (std::int64_t i = 0; i < kCheckedRows; ++i) rows[i] = i * (tokens - 1) / (kCheckedRows - 1);
  return rows;
}

std::vector<float> gather_rows(Device device, DType dtype, const ConstMatrix& matrix,
                               const Rows& rows) {
  if (!device.is_cpu()) return gpu::gather_rows(device, dtype, matrix, rows);
  const auto* values = static_cast<const std::uint16_t*>(matrix.data);
  std::vector<float> result;
  result.reserve(rows.size() * matrix.columns);
  for (const std::int64_t row : rows) {
    for (std::int64_t column = 0; column < matrix.columns; ++column) {
      result.push_back(
          to_float(dtype, values[row * matrix.row_stride + column * matrix.column_stride]));
    }
  }
  return result;
}

std::vector<float> weight_panel(DType dtype, const ConstMatrix& weight,
                                const std::optional<WeightScales>& scales, const Rows& rows) {
  if (!scales) return gather_rows(Device::cpu(), dtype, weight, rows);
  std::vector<float> panel;
  const std::int64_t inputs = inputs_of(weight, scales);
  panel.reserve(rows.size() * inputs);
  for (const std::int64_t row : rows) {
    for (std::int64_t column = 0; column < inputs; ++column) {
      panel.push_back(value_of(weight, *scales, row, column));
    }
  }
  return panel;
}

std::vector<float> product(Device device, DType dtype, const std::vector<float>& input,
                           std::int64_t row_count, const ConstMatrix& weight,
                           const std::optional<WeightScales>& scales) {
  if (!device.is_cpu()) return gpu::reference_product(device, dtype, input, weight, scales);
  std::vector<float> result(row_count * weight.rows);
  Eigen::Map<FloatMatrix> outputs(result.data(), row_count, weight.rows);
  const Eigen::Map<const FloatMatrix> left(input.data(), row_count, inputs_of(weight, scales));
  for (std::int64_t first = 0; first < weight.rows; first += kPanelRows) {
    const std::int64_t count = std::min(kPanelRows, weight.rows - first);
    const std::vector<float> panel = weight_panel(dtype, weight, scales, row_range(first, count));
    const Eigen::Map<const FloatMatrix> right(panel.data(), count, left.cols());
    outputs.middleCols(first, count).noalias() = left * right.transpose();
  }
  return result;
}

// The textbook formulas, apart from those that the back ends use.
float textbook(Activation activation, float v) {
  constexpr float kRootOfTwoOverPi =
      std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
  switch (activation) {
    case Activation::kIdentity: break;
    case Activation::kRelu: return v < 0 ? 0 : v;
    case Activation::kRelu2: return v < 0 ? 0 : v * v;
    case Activation::kGelu: return 0.5F * v * (1 + std::erf(v / std::numbers::sqrt2_v<float>));
    case Activation::kGeluTanh:
      return 0.5F * v * (1 + std::tanh(kRootOfTwoOverPi * (v + 0.044715F * v * v * v)));
    case Activation::kSilu: return v / (1 + std::exp(-v));
  }
  return v;
}

/// What becomes of the activations ahead of an FP8 layer. A reference holds the results of the
/// first few of these, one after the other.
enum Variant : std::uint8_t {
  kRounded,     ///< To E4M3, as our kernels do.
  kUnrounded,   ///< As on a route that dequantises the weights.
  kNudgedUp,    ///< Rounded after they have grown by as much as a right sum may be off.
  kNudgedDown,  ///< Or shrunk.
  kVariants,
};

bool rounds_its_input(const Layer& layer) {
  if (!traits(layer.main_loop()).quantizes_activations()) return false;
  return !layer.gate || (main_loop_of(layer.gate_scales) == layer.main_loop() &&
                         layer.gate_scales->scales.format == layer.scales->scales.format);
}

int variants_for(const Chain& chain) {
  return std::ranges::any_of(chain.layers(), rounds_its_input) ? kVariants : 1;
}

void round_to_fp8(std::span<float> row, float nudge) {
  while (!row.empty()) {
    const auto group = row.first(std::min<std::size_t>(row.size(), kTokenScaleValues));
    float peak = 0;
    for (const float value : group) peak = std::fmax(peak, std::fabs(value));
    const float scale = fp8::token_scale(peak);
    for (float& value : group) {
      const std::uint8_t code = fp8::encode(Fp8Format::kE4M3, value * (1 / scale) * (1 + nudge));
      value = fp8::decode(Fp8Format::kE4M3, code) * scale;
    }
    row = row.subspan(group.size());
  }
}

/// How far a right computation of a layer's input may be from ours, relative to its size.
float input_tolerance(const Layer* before) {
  if (before == nullptr) return 0;
  // After any other layer, it has passed through 16 bits, and so may the weights have.
  return rounds_its_input(*before) ? 0x1p-10F : 0x1p-7F;
}

void round_variants(std::span<float> values, std::int64_t width, int variants, float tolerance) {
  const std::array<float, kVariants> nudges{0, 0, tolerance, -tolerance};
  const std::int64_t each = std::ssize(values) / variants;
  for (std::int64_t first = 0; first < std::ssize(values); first += width) {
    const std::int64_t variant = first / each;
    if (variant != kUnrounded) round_to_fp8(values.subspan(first, width), nudges[variant]);
  }
}

/// Some tokens' values in each variant, as they pass through a call.
class ReferenceRows {
 public:
  ReferenceRows(Device device, DType dtype, const ConstMatrix& x, const Rows& tokens, int variants)
      : device_(device), dtype_(dtype), variants_(variants) {
    for (int variant = 0; variant < variants; ++variant)
      rows_.insert(rows_.end(), tokens.begin(), tokens.end());
    values = gather(x);
  }

  std::vector<float> values;

  [[nodiscard]] std::vector<float> gather(const ConstMatrix& matrix) const {
    return gather_rows(device_, dtype_, matrix, rows_);
  }

  void add(std::span<const float> other) {
    for (std::size_t i = 0; i < values.size(); ++i) values[i] += other[i];
  }

  void apply(const std::optional<Norm>& norm) {
    if (!norm) return;
    const std::vector<float> weight = gather_rows(device_, dtype_, as_row(norm->weight), {0});
    for (std::size_t first = 0; first < values.size(); first += weight.size()) {
      const auto row = std::span(values).subspan(first, weight.size());
      const double squares = std::inner_product(row.begin(), row.end(), row.begin(), 0.0);
      const double rms = std::sqrt(squares / static_cast<double>(row.size()) + norm->eps);
      for (std::size_t i = 0; i < row.size(); ++i)
        row[i] = static_cast<float>(row[i] / rms) * (norm->offset + weight[i]);
    }
  }

  void apply(const Layer& layer) {
    if (rounds_its_input(layer))
      round_variants(values, layer.weight.columns, variants_, input_tolerance(last_layer_));
    last_layer_ = &layer;
    std::vector<float> next = linear(layer.weight, layer.scales, layer.bias);
    if (layer.gate) {
      const std::vector<float> gate = linear(*layer.gate, layer.gate_scales, layer.gate_bias);
      const auto [limit, alpha, up_offset] = layer.clamp;
      for (std::size_t i = 0; i < next.size(); ++i) {
        next[i] = (std::clamp(next[i], -limit, limit) + up_offset) *
                  (textbook(layer.activation, alpha * std::min(gate[i], limit)) / alpha);
      }
    } else {
      for (float& value : next) value = textbook(layer.activation, value);
    }
    values = std::move(next);
  }

 private:
  [[nodiscard]] std::vector<float> linear(const ConstMatrix& weight,
                                          const std::optional<WeightScales>& scales,
                                          const std::optional<ConstVector>& bias) const {
    std::vector<float> outputs =
        product(device_, dtype_, values, std::ssize(rows_), weight, scales);
    if (!bias) return outputs;
    const std::vector<float> offsets = gather_rows(device_, dtype_, as_row(*bias), {0});
    for (std::size_t i = 0; i < outputs.size(); ++i) outputs[i] += offsets[i % offsets.size()];
    return outputs;
  }

  Device device_;
  DType dtype_;
  int variants_;
  Rows rows_;
  const Layer* last_layer_ = nullptr;
};

std::vector<float> reference_rows(Device device, const Chain& chain, const Rows& tokens,
                                  int variants) {
  if (tokens.empty()) return {};
  ReferenceRows rows(device, chain.dtype, chain.x, tokens, variants);
  rows.apply(chain.norm);
  for (const Layer& layer : chain.layers()) rows.apply(layer);
  if (chain.residual) rows.add(rows.gather(*chain.residual));
  return std::move(rows.values);
}

/// `output` is 0 for the new residual, and then counts through `next_out`.
std::vector<float> layer_reference_rows(Device device, const LayerCall& call, const Rows& tokens,
                                        std::size_t output) {
  if (tokens.empty()) return {};
  ReferenceRows rows(device, call.dtype, call.x, tokens, variants_for(products_of(call)));
  if (call.out_proj) rows.apply(*call.out_proj);
  rows.apply(call.out_norm);
  if (call.residual) rows.add(rows.gather(*call.residual));
  const std::vector<float> stream = rows.values;
  rows.apply(call.norm);
  for (const Layer& layer : call.block.value()) rows.apply(layer);
  rows.apply(call.block_norm);
  rows.add(stream);
  if (output > 0) rows.apply(call.next_norm);
  if (output > 0 && !call.next_proj.empty()) rows.apply(call.next_proj[output - 1]);
  return std::move(rows.values);
}

std::vector<float> expert_reference_rows(Device device, const Experts& experts,
                                         const Choices& choices, const Rows& rows) {
  struct Share {
    Rows tokens;
    std::vector<std::pair<std::int64_t, float>> places_and_weights;
  };
  Chain chain = experts.chain;
  const auto widen = [&](std::uint16_t bits) { return to_float(chain.dtype, bits); };
  std::map<int, Share> shares;
  for (std::int64_t place = 0; place < std::ssize(rows); ++place) {
    const auto token = static_cast<int>(rows[place]);
    for (int choice = 0; choice < experts.top_k(); ++choice) {
      const int expert = choices.expert(token, choice, experts.count);
      if (expert < 0) continue;
      shares[expert].tokens.push_back(token);
      shares[expert].places_and_weights.emplace_back(place, choices.weight(token, choice, widen));
    }
  }
  const std::int64_t width = chain.out.columns;
  const int variants = variants_for(chain);
  std::vector<float> outputs(variants * rows.size() * width);
  for (const auto& [expert, share] : shares) {
    for (int layer = 0; layer < 2; ++layer) chain.layers()[layer] = experts.layer_of(expert, layer);
    const std::vector<float> results = reference_rows(device, chain, share.tokens, variants);
    auto result = results.begin();
    for (int variant = 0; variant < variants; ++variant) {
      for (const auto& [place, weight] : share.places_and_weights) {
        const std::int64_t first = (variant * std::ssize(rows) + place) * width;
        for (std::int64_t i = 0; i < width; ++i) outputs[first + i] += weight * *result++;
      }
    }
  }
  return outputs;
}

}  // namespace

std::vector<float> reference(const Chain& chain) {
  return reference_rows(Device::cpu(), chain, row_range(0, chain.x.rows), 1);
}

std::vector<float> to_floats(DType dtype, const ConstMatrix& matrix) {
  return gather_rows(Device::cpu(), dtype, matrix, row_range(0, matrix.rows));
}

std::vector<float> spot_values(Device device, DType dtype, const ConstMatrix& matrix) {
  return gather_rows(device, dtype, matrix, spread_rows(matrix.rows));
}

double relative_error(std::span<const float> result, std::span<const float> expected) {
  if (result.size() != expected.size()) return std::numeric_limits<double>::quiet_NaN();
  double squared_error = 0;
  double squared_norm = 0;
  for (std::size_t i = 0; i < result.size(); ++i) {
    const double wanted = expected[i];
    squared_error += (result[i] - wanted) * (result[i] - wanted);
    squared_norm += wanted * wanted;
  }
  return squared_error == 0 ? 0 : std::sqrt(squared_error / squared_norm);
}

double error_limit(const ChainShape& shape) {
  constexpr double kErrorPerLayer = 4e-3;
  // A sum that is slightly off may round to the next FP8 number, a tenth away. That spoils more
  // outputs of the next layer, until its rounding has nothing in common with the reference's.
  constexpr double kFirstRoundingError = 1.2e-2;
  constexpr double kLaterRoundingError = 2.5e-2;
  double limit = 0;
  double rounding_error = kFirstRoundingError;
  for (const LayerShape& layer : shape.layers()) {
    limit = (limit + kErrorPerLayer) * traits(layer.activation).error_gain;
    if (layer.quantizes_output) limit += std::exchange(rounding_error, kLaterRoundingError);
  }
  return limit;
}

SpotCheck::SpotCheck(Device device, const Chain& chain)
    : device_(device),
      dtype_(chain.dtype),
      out_(chain.out),
      shape_(shape_of(chain)),
      rows_(spread_rows(chain.x.rows)),
      expected_(reference_rows(device, chain, rows_, variants_for(chain))) {}

SpotCheck::SpotCheck(Device device, const LayerCall& call, std::size_t output)
    : device_(device),
      dtype_(call.dtype),
      out_(output == 0 ? call.out : call.next_out.at(output - 1)),
      shape_(planned_shape(call)),
      rows_(spread_rows(call.x.rows)),
      expected_(layer_reference_rows(device, call, rows_, output)) {}

SpotCheck::SpotCheck(Device device, const Experts& experts, const Choices& on_host)
    : device_(device),
      dtype_(experts.chain.dtype),
      out_(experts.chain.out),
      shape_(shape_of(experts.chain)),
      rows_(spread_rows(out_.rows)),
      expected_(expert_reference_rows(device, experts, on_host, rows_)) {}

double SpotCheck::error(bool may_round) const {
  const std::vector<float> result = gather_rows(device_, dtype_, out_, rows_);
  const double error = relative_error(result, expected(has_variants() ? kUnrounded : kRounded));
  return may_round ? std::min(error, relative_error(result, expected(kRounded))) : error;
}

double SpotCheck::limit(bool may_round) const {
  const double unrounded = error_limit(with_main_loop(shape_, MainLoop::k16Bit));
  if (!may_round || !has_variants()) return unrounded;
  // Few values, or one that dwarfs the others, make a single rounding count for more.
  const double doubt = relative_error(expected(kNudgedUp), expected(kNudgedDown));
  return std::max(error_limit(shape_), unrounded + doubt);
}

bool SpotCheck::has_variants() const {
  return expected_.size() > expected(kRounded).size();
}

std::span<const float> SpotCheck::expected(int variant) const {
  const std::size_t size = rows_.size() * out_.columns;
  return std::span(expected_).subspan(variant * size, size);
}

}  // namespace tilepipe
