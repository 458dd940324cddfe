// The one form that every dense operation is lowered to: a list of GEMM layers.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "core/formats.hpp"
#include "tilepipe/layer.hpp"

namespace tilepipe {

inline constexpr int kMaxLayers = 8;
inline constexpr std::int64_t kElementBytes = 2;
/// Tile coordinates are 32-bit, with room for a tile that hangs over the edge.
inline constexpr std::int64_t kMaxExtent = INT32_MAX - 1023;

/// Row r of the weight has the scale of row first_row + r * row_step of the stored matrix, which
/// for experts holds both the gate and up.
struct WeightScales {
  ConstScales scales = {};
  int first_row = 0;
  int row_step = 1;

  friend bool operator==(const WeightScales&, const WeightScales&) = default;
};

inline MainLoop main_loop_of(const std::optional<WeightScales>& weight) {
  return weight ? traits(weight->scales.recipe).main_loop : MainLoop::k16Bit;
}

/// The values in a row of a weight, whose view has bytes if it has scales.
inline std::int64_t inputs_of(const auto& weight, const std::optional<WeightScales>& scales) {
  return scales ? weight.columns * traits(scales->scales.recipe).values_per_byte() : weight.columns;
}

/// act(weight(v) + bias), or act(gate(v) + gate_bias) * (weight(v) + bias) with a gate.
/// Only a chain's first layer may have a gate.
struct Layer {
  ConstMatrix weight = {};
  std::optional<ConstMatrix> gate = std::nullopt;
  std::optional<ConstVector> bias = std::nullopt;
  std::optional<ConstVector> gate_bias = std::nullopt;
  Activation activation = Activation::kIdentity;
  /// With these, `weight` and `gate` are views of bytes.
  std::optional<WeightScales> scales = std::nullopt;
  std::optional<WeightScales> gate_scales = std::nullopt;
  GateClamp clamp = {};

  [[nodiscard]] MainLoop main_loop() const { return main_loop_of(scales); }
  [[nodiscard]] std::int64_t inputs() const { return inputs_of(weight, scales); }
  friend bool operator==(const Layer&, const Layer&) = default;
};

/// A call whose operands have been validated.
struct Chain {
  std::string_view operation;  ///< Names the call in messages.
  DType dtype = DType::kBFloat16;
  ConstMatrix x = {};
  std::array<Layer, kMaxLayers> layer_storage = {};
  int layer_count = 0;
  std::optional<ConstMatrix> residual = std::nullopt;
  Matrix out = {};
  /// The first layer takes the RMSNorm of x.
  std::optional<Norm> norm = std::nullopt;

  [[nodiscard]] std::span<const Layer> layers() const {
    return std::span(layer_storage).first(layer_count);
  }
  [[nodiscard]] std::span<Layer> layers() { return std::span(layer_storage).first(layer_count); }
  [[nodiscard]] bool has(MainLoop loop) const {
    return std::ranges::count(layers(), loop, &Layer::main_loop) > 0;
  }
  friend bool operator==(const Chain& a, const Chain& b) {
    return a.x == b.x && a.out == b.out && std::ranges::equal(a.layers(), b.layers()) &&
           a.operation == b.operation && a.dtype == b.dtype && a.residual == b.residual &&
           a.norm == b.norm;
  }
};

/// Validates and lowers the arguments. Throws InvalidArgument.
Chain make_chain(const MlpArguments& arguments, std::string_view operation = "mlp");
Chain make_chain(const ChainArguments& arguments, std::string_view operation = "chain");

/// The same checks for a call whose weights, from `inputs` to `outputs` columns, had them earlier.
void validate_tensors(std::string_view operation, const ConstMatrix& x,
                      const std::optional<ConstMatrix>& residual, const Matrix& out,
                      std::int64_t inputs, std::int64_t outputs);

/// Throws InvalidArgument for options that no call accepts.
void validate(std::string_view operation, const Options& options);

/// Throws InvalidArgument if the workspace is under `needed` bytes or overlaps an operand.
void validate_workspace(const Chain& chain, const Workspace& workspace, std::size_t needed);

}  // namespace tilepipe
