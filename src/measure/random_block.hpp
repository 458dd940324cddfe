// Random operands for a block of any shape, for benchmarks and the tuner. The values are roughly
// normal, and scaled so that every layer's output is near one.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "core/experts.hpp"
#include "core/layer.hpp"
#include "measure/operands.hpp"

namespace tilepipe {

/// The widths of the projections that layer() has around a block. Zero leaves one out.
struct SpanWidths {
  std::int64_t attended = 0;   ///< The inputs of out_proj.
  std::int64_t projected = 0;  ///< The outputs of next_proj.
};

/// A chain, a mixture of experts, or a whole layer(), without its data.
struct BlockSpec {
  DType dtype = DType::kBFloat16;
  ChainShape shape = {};
  bool biased = false;
  bool residual = false;
  /// The gate lies right before the other half in memory, as serving engines keep it.
  bool merged_gate = true;
  /// Of every weight. Set it with quantized(), which gives the shape its main loop.
  std::optional<Quantization> quantization = std::nullopt;
  /// If not zero, `shape` is that of one expert.
  int experts = 0;
  int top_k = 0;
  /// With these, `shape` is that of a layer's block.
  std::optional<SpanWidths> span = std::nullopt;
};

/// A layer's GEMMs, as they are planned.
ChainShape span_shape(const BlockSpec& spec);

BlockSpec quantized(BlockSpec spec, const std::optional<Quantization>& kind);

/// A chain's x, out and several sets of weights. Copies share the memory.
class RandomBlock {
 public:
  /// On a GPU it makes enough weight sets that none is still in L2 when its turn comes again.
  RandomBlock(Device device, const BlockSpec& spec);

  /// How many sets to rotate through at this token count.
  [[nodiscard]] int weight_sets(std::int64_t tokens) const;
  /// A chain over the first `tokens` rows, at most the spec's. All chains share x and out.
  [[nodiscard]] Chain chain(int weight_set, std::int64_t tokens) const;
  [[nodiscard]] const Operands& operands() const { return operands_; }
  [[nodiscard]] Device device() const { return operands_.device; }

  /// Fills out with NaN, so that a row which a call skips cannot pass a check.
  void poison_output() { operands_.output.fill(0xFF); }

 private:
  Operands operands_;
  std::vector<Chain> chains_;
};

/// One call for each set of weights, with a residual and both usual norms.
struct LayerData {
  Operands operands;
  std::vector<LayerCall> calls = {};
};
LayerData random_layers(Device device, const BlockSpec& spec);

/// Each token's experts and their weights, row-major on the host. Every id is in range.
struct HostRouting {
  std::int64_t tokens = 0;
  int top_k = 0;
  std::vector<std::int32_t> ids = {};
  std::vector<float> weights = {};

  [[nodiscard]] Choices choices() const {
    return {{ids.data(), tokens, top_k}, {weights.data(), tokens, top_k}, IdType::kInt32, true};
  }
};

struct ExpertData {
  Operands operands;
  /// All but the routing and out.
  MoeArguments arguments = {};
  HostRouting routing = {};
  /// Timed calls take turns with this many renumberings of the experts, which keeps the weights of
  /// the popular ones out of L2.
  int rotations = 1;
};

/// Tokens draw distinct experts, and the n-th most popular one is 1/n as likely as the first.
ExpertData random_experts(Device device, const BlockSpec& spec);

}  // namespace tilepipe
