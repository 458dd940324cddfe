#include "tune/random_block.hpp"

#include <algorithm>
#include <cmath>
#include <random>

#include "core/arithmetic.hpp"
#include "core/number_format.hpp"
#include "core/quantized_weight.hpp"
#include "core/slice.hpp"
#include "cpu/quantize.hpp"
#include "cuda/measuring.hpp"
#include "kernels/random_normal.hpp"

namespace tilepipe {
namespace {

/// Over four times the L2 of an H100 or H200.
constexpr double kColdBytes = 256 << 20;
/// Tiny blocks would need thousands of sets, and their time is launch latency anyway.
constexpr double kMaxWeightSets = 64;

std::int64_t padded(std::int64_t columns) {
  return round_up(columns, 16 / kElementBytes);
}

/// The peaks of large blocks are all alike. The factors have a mean square near one.
void spread_scales(Buffer& buffer, std::uint32_t seed) {
  std::vector<float> scales(buffer.bytes() / sizeof(float));
  buffer.download(scales.data(), buffer.bytes());
  std::minstd_rand engine(seed * 0x9E3779B9);
  for (float& scale : scales) scale *= 0.6F + 0.75F * static_cast<float>(engine() % 256) / 256;
  buffer.upload(scales.data(), buffer.bytes());
}

void quantize_and_wait(Device device, const QuantizeArguments& arguments) {
  if constexpr (TILEPIPE_HAS_CUDA) {
    if (!device.is_cpu()) return gpu::quantize_and_wait(device, arguments);
  }
  cpu::quantize(arguments);
}

}  // namespace

int cold_weight_sets(const ChainShape& shape) {
  double bytes = 0;
  for (const LayerShape& layer : shape.layers()) {
    bytes +=
        static_cast<double>(layer.weight_rows() * layer.inputs * bytes_per_weight(layer.precision));
  }
  return static_cast<int>(std::clamp(std::ceil(kColdBytes / bytes), 2.0, kMaxWeightSets));
}

void fill_random(Device device, DType dtype, const Buffer& buffer, float scale,
                 std::uint32_t seed) {
  const auto count = static_cast<std::int64_t>(buffer.bytes()) / kElementBytes;
  if constexpr (TILEPIPE_HAS_CUDA) {
    if (!device.is_cpu()) return gpu::fill_random(device, dtype, buffer.data(), count, scale, seed);
  }
  auto* values = static_cast<std::uint16_t*>(buffer.data());
  for (std::int64_t i = 0; i < count; ++i) {
    values[i] = from_float(dtype, scale * kernels::random_normal(seed, i));
  }
}

QuantizedWeights random_quantized(Device device, Quantization kind, std::int64_t count,
                                  std::int64_t rows, std::int64_t columns,
                                  std::vector<Buffer>& buffers) {
  const std::int64_t stride = round_up(columns, 16);
  const ScaleGrid grid = scale_grid(kind.recipe, rows, columns);
  const bool is_mx = kind.recipe == Recipe::kMxfp8;
  const std::int64_t scale_stride = is_mx ? round_up(grid.columns, 4) : grid.columns;
  Buffer bytes(device, count * rows * stride);
  Buffer scales(device, count * grid.rows * scale_stride * bytes_per_scale(kind.recipe));
  const Quantized out{
      {bytes.data(), count, rows, columns, rows * stride, stride},
      {kind.recipe, kind.format, scales.data(), scale_stride, 1, grid.rows * scale_stride}};
  buffers.insert(buffers.end(), {bytes, scales});
  const auto seed = static_cast<std::uint32_t>(buffers.size());

  const Buffer source(device, bytes.bytes() * kElementBytes);
  fill_random(device, DType::kBFloat16, source, 1.0F / std::sqrt(static_cast<float>(columns)),
              seed);
  bytes.fill(0xFF);  // NaN between the rows.
  ConstMatrices view = out.bytes;
  view.data = source.data();
  quantize_and_wait(device, {.source = view, .out = out});
  if (!is_mx) spread_scales(scales, seed);
  return {out.bytes, out.scales};
}

BlockSpec quantized(BlockSpec spec, const std::optional<Quantization>& kind) {
  spec.quantization = kind;
  spec.shape = with_precision(spec.shape, precision_of(kind));
  return spec;
}

RandomBlock::RandomBlock(Device device, const BlockSpec& spec) : device_(device), spec_(spec) {
  const ChainShape& shape = spec.shape;
  const std::int64_t outputs = shape.layers().back().outputs;
  out_ = Buffer(device, shape.tokens * padded(outputs) * kElementBytes);

  Chain chain{.operation = "random block", .dtype = spec.dtype, .layer_count = shape.layer_count};
  chain.x = add_matrix(shape.tokens, shape.layers().front().inputs, 1.0F);
  chain.out = {out_.data(), shape.tokens, outputs, padded(outputs)};
  if (spec.residual) chain.residual = add_matrix(shape.tokens, outputs, kBiasScale);

  const int sets = device.is_cpu() ? 1 : cold_weight_sets(shape);
  for (int set = 0; set < sets; ++set) {
    for (int i = 0; i < shape.layer_count; ++i) chain.layers()[i] = add_layer(shape.layers()[i]);
    chains_.push_back(chain);
  }
}

int RandomBlock::weight_sets(std::int64_t tokens) const {
  const std::int64_t hidden_bytes = tokens * spec_.shape.layers().front().outputs * kElementBytes;
  const bool activations_flush_l2 = static_cast<double>(hidden_bytes) >= kColdBytes;
  return activations_flush_l2 ? 1 : static_cast<int>(chains_.size());
}

Chain RandomBlock::chain(int weight_set, std::int64_t tokens) const {
  Chain chain = chains_.at(weight_set);
  chain.x.rows = chain.out.rows = tokens;
  if (chain.residual) chain.residual->rows = tokens;
  return chain;
}

void RandomBlock::poison_output() {
  out_.fill(0xFF);
}

ConstMatrix RandomBlock::add_matrix(std::int64_t rows, std::int64_t columns, float scale) {
  const Buffer& buffer = inputs_.emplace_back(device_, rows * padded(columns) * kElementBytes);
  fill_random(device_, spec_.dtype, buffer, scale, static_cast<std::uint32_t>(inputs_.size()));
  return {buffer.data(), rows, columns, padded(columns)};
}

Layer RandomBlock::add_layer(const LayerShape& shape) {
  const float scale = 1.0F / std::sqrt(static_cast<float>(shape.inputs));
  const auto add_weight = [&](std::int64_t rows) {
    return shape.transposed ? add_matrix(shape.inputs, rows, scale).transposed()
                            : add_matrix(rows, shape.inputs, scale);
  };
  const auto add_bias = [&] {
    return ConstVector{add_matrix(1, shape.outputs, kBiasScale).data, shape.outputs};
  };
  const auto add_quantized = [&](std::optional<WeightScales>& scales) {
    const QuantizedWeights made =
        random_quantized(device_, *spec_.quantization, 1, shape.outputs, shape.inputs, inputs_);
    scales = WeightScales{made.scales};
    return ConstMatrix{made.bytes.data, shape.outputs, shape.inputs, made.bytes.row_stride};
  };

  Layer layer{.activation = shape.activation};
  if (spec_.quantization) {
    if (shape.gated) layer.gate = add_quantized(layer.gate_scales);
    layer.weight = add_quantized(layer.scales);
  } else if (shape.gated) {
    // One allocation either way: two could be neighbours by chance.
    const std::int64_t second_half = padded(shape.outputs) + (spec_.merged_gate ? 0 : 64);
    const ConstMatrix both = add_weight(second_half + shape.outputs);
    layer.gate = rows_of(both, 0, shape.outputs);
    layer.weight = rows_of(both, second_half, shape.outputs);
  } else {
    layer.weight = add_weight(shape.outputs);
  }
  if (spec_.biased) layer.bias = add_bias();
  if (spec_.biased && shape.gated) layer.gate_bias = add_bias();
  return layer;
}

}  // namespace tilepipe
