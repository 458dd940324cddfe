#include "measure/operands.hpp"

#include <algorithm>
#include <cmath>
#include <random>

#include "backend/cpu/quantize.hpp"
#include "backend/cuda/measuring.hpp"
#include "core/arithmetic.hpp"
#include "core/number_format.hpp"
#include "core/quantized_weight.hpp"
#include "core/refuse.hpp"
#include "kernels/random_normal.hpp"

namespace tilepipe {
namespace {

constexpr std::int64_t kRowAlignmentBytes = 16;

/// The peaks of large blocks are all alike. The factors have a mean square near one.
void spread_scales(Buffer& buffer, std::uint32_t seed) {
  std::vector<float> scales(buffer.bytes() / sizeof(float));
  buffer.download(scales.data(), buffer.bytes());
  std::minstd_rand engine(seed * 0x9E3779B9);
  for (float& scale : scales) scale *= 0.6F + 0.75F * static_cast<float>(engine() % 256) / 256;
  buffer.upload(scales.data(), buffer.bytes());
}

void quantize_and_wait(Device device, const QuantizeArguments& arguments) {
  if (!device.is_cpu()) return gpu::quantize_and_wait(device, arguments);
  cpu::quantize(arguments);
}

StoredWeights random_quantized(Operands& operands, Quantization kind, std::int64_t count,
                               std::int64_t rows, std::int64_t columns, float scale) {
  const Device device = operands.device;
  const FormatTraits format = traits(kind.recipe);
  const int packed = format.values_per_byte();
  if (columns % packed != 0)
    refuse("quantize", "a weight has {} inputs, but {} needs an even number", columns, format.name);
  const std::int64_t stride = round_up(columns / packed, kRowAlignmentBytes);
  const ScaleGrid grid = scale_grid(kind.recipe, rows, columns);
  const WideType scale_type =
      format.scale_type == ScaleType::kWide ? wide_type(operands.dtype) : WideType::kFloat32;
  Buffer bytes(device, count * rows * stride);
  Buffer scales(device, count * grid.rows * grid.columns * format.scale_bytes(scale_type));
  Quantized out{{bytes.data(), count, rows, columns / packed, rows * stride, stride},
                {kind.recipe, kind.format, scales.data(), grid.columns, 1, grid.rows * grid.columns,
                 scale_type}};
  operands.inputs.insert(operands.inputs.end(), {bytes, scales});
  const auto seed = static_cast<std::uint32_t>(operands.inputs.size());
  if (format.has_global_scale)
    out.scales.secondary.data = operands.inputs.emplace_back(device, count * sizeof(float)).data();
  out.scales = with_strides(out.scales, out.bytes);

  const Buffer source(device, bytes.bytes() * packed * kElementBytes);
  fill_random(device, DType::kBFloat16, source, scale, seed);
  bytes.fill(0xFF);  // In FP8, NaN between the rows.
  const ConstMatrices view{source.data(),          count,          rows, columns,
                           rows * stride * packed, stride * packed};
  quantize_and_wait(device, {.source = view, .out = out});
  if (format.scale_type == ScaleType::kFloat32) spread_scales(scales, seed);
  return {out.bytes, out.scales};
}

}  // namespace

void fill_random(Device device, DType dtype, const Buffer& buffer, float scale,
                 std::uint32_t seed) {
  const auto count = static_cast<std::int64_t>(buffer.bytes()) / kElementBytes;
  if (!device.is_cpu()) return gpu::fill_random(device, dtype, buffer.data(), count, scale, seed);
  auto* values = static_cast<std::uint16_t*>(buffer.data());
  for (std::int64_t i = 0; i < count; ++i) {
    values[i] = from_float(dtype, scale * kernels::random_normal(seed, i));
  }
}

std::int64_t padded_columns(std::int64_t columns) {
  return round_up(columns, kRowAlignmentBytes / kElementBytes);
}

ConstMatrix Operands::random(std::int64_t rows, std::int64_t columns, float scale) {
  const std::int64_t stride = padded_columns(columns);
  const Buffer& buffer = inputs.emplace_back(device, rows * stride * kElementBytes);
  if (rows > 0)
    fill_random(device, dtype, buffer, scale, static_cast<std::uint32_t>(inputs.size()));
  return {buffer.data(), rows, columns, stride};
}

StoredWeights Operands::random_weights(const LayerShape& layer, std::int64_t count,
                                       std::int64_t rows, const std::optional<Quantization>& kind) {
  const float scale = 1.0F / std::sqrt(static_cast<float>(layer.inputs));
  if (kind) return random_quantized(*this, *kind, count, rows, layer.inputs, scale);
  if (layer.transposed) {
    const ConstMatrix all = random(count * layer.inputs, rows, scale);
    return {
        {all.data, count, rows, layer.inputs, layer.inputs * all.row_stride, 1, all.row_stride}};
  }
  const ConstMatrix all = random(count * rows, layer.inputs, scale);
  return {{all.data, count, rows, layer.inputs, rows * all.row_stride, all.row_stride}};
}

Matrix Operands::allocate_output(std::int64_t rows, std::int64_t columns, std::int64_t row_stride) {
  output = Buffer(device, rows * row_stride * kElementBytes);
  return {output.data(), rows, columns, row_stride};
}

void* Operands::upload(std::span<const std::byte> bytes) {
  Buffer& buffer = inputs.emplace_back(device, bytes.size());
  if (!bytes.empty()) buffer.upload(bytes.data(), bytes.size());
  return buffer.data();
}

}  // namespace tilepipe
