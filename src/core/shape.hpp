// All that planning needs to know of a chain: sizes and layouts, but no pointers.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>

#include "core/chain.hpp"

namespace tilepipe {

/// Whether a layer exchanges tiles with other devices (plan/links.hpp).
enum class Link : std::uint8_t {
  kNone,
  kTiles,
  kRows,  ///< And a pipeline runs through it, so whole rows of tiles should finish early.
};

struct LayerShape {
  std::int64_t inputs = 0;
  std::int64_t outputs = 0;
  bool gated = false;
  /// The kernel reads the weights as they lie in [in, out] order.
  bool transposed = false;
  Activation activation = Activation::kIdentity;
  /// No single strided view covers both the gate and the other weight.
  bool scattered_gate = false;
  Link link = Link::kNone;
  /// Its output leaves through links rather than through the workspace.
  bool has_outlets = false;
  /// The same in all layers of a launch, unless it is the decode kernel's.
  MainLoop main_loop = MainLoop::k16Bit;
  /// It writes E4M3 and TokenScales, for the next layer to read.
  bool quantizes_output = false;
  /// For the decode planner: so many experts' outputs lie side by side, or their inputs add up.
  int output_experts = 0;
  int input_experts = 0;

  [[nodiscard]] std::int64_t weight_rows() const { return gated ? 2 * outputs : outputs; }
  /// Without the scales.
  [[nodiscard]] std::int64_t weight_bytes() const {
    return weight_rows() * traits(main_loop).weight_bytes(inputs);
  }
  friend bool operator==(const LayerShape&, const LayerShape&) = default;
};

struct ChainShape {
  std::int64_t tokens = 0;
  int layer_count = 0;
  std::array<LayerShape, kMaxLayers> layer_storage = {};

  [[nodiscard]] std::span<const LayerShape> layers() const {
    return std::span(layer_storage).first(layer_count);
  }
  [[nodiscard]] MainLoop main_loop() const { return layer_storage[0].main_loop; }
  [[nodiscard]] bool has(MainLoop loop) const {
    return std::ranges::count(layers(), loop, &LayerShape::main_loop) > 0;
  }
  friend bool operator==(const ChainShape&, const ChainShape&) = default;
};

struct ChainShapeHash {
  std::size_t operator()(const ChainShape& shape) const;
};

/// The layer's weights can all be read in place, and only in [in, out] order.
bool is_read_transposed(const Layer& layer);

ChainShape shape_of(const Chain& chain);

/// The same for the decode kernel, where each layer keeps its own main loop.
ChainShape decode_shape_of(const Chain& chain);

/// The shape of an MLP block with row-major weights.
ChainShape mlp_shape(std::int64_t tokens, std::int64_t hidden, std::int64_t intermediate,
                     Activation activation, bool gated);

/// The same sizes for that main loop.
ChainShape with_main_loop(ChainShape shape, MainLoop main_loop);

double flops(const ChainShape& shape);
/// The weights, the input and the output, each moved once.
double fewest_bytes(const ChainShape& shape);

}  // namespace tilepipe
