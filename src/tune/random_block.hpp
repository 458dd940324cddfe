// Random operands for a chain of any shape, for benchmarks and the tuner.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "core/quantization.hpp"
#include "core/shape.hpp"
#include "cuda/memory.hpp"

namespace tilepipe {

inline constexpr float kBiasScale = 0.25F;

/// How many copies of the weights must take turns for none to be still in L2 at its next turn.
int cold_weight_sets(const ChainShape& shape);

/// Roughly normal values times `scale`, the same for one seed on every device.
void fill_random(Device device, DType dtype, const Buffer& buffer, float scale, std::uint32_t seed);

struct QuantizedWeights {
  ConstMatrices bytes;
  ConstScales scales;
};

/// `count` random weights in padded rows, which keep the size of a token. Their blocks differ in
/// size, so that a wrong scale shows. Their memory is appended to `buffers`.
QuantizedWeights random_quantized(Device device, Quantization kind, std::int64_t count,
                                  std::int64_t rows, std::int64_t columns,
                                  std::vector<Buffer>& buffers);

/// A chain without its data.
struct BlockSpec {
  DType dtype = DType::kBFloat16;
  ChainShape shape = {};
  bool biased = false;
  bool residual = false;
  /// The gate lies right before the other half in memory, as serving engines keep it.
  bool merged_gate = true;
  /// Of every weight. Set it with quantized(), which gives the shape its precision.
  std::optional<Quantization> quantization = std::nullopt;
};

BlockSpec quantized(BlockSpec spec, const std::optional<Quantization>& kind);

/// Owns x, out and several sets of weights. The values are roughly normal, and scaled so that every
/// layer's output is near one. Every operand is aligned and padded, so no call has to copy it.
class RandomBlock {
 public:
  /// On a GPU it makes enough weight sets that none is still in L2 when its turn comes again.
  RandomBlock(Device device, const BlockSpec& spec);

  /// How many sets to rotate through at this token count.
  [[nodiscard]] int weight_sets(std::int64_t tokens) const;

  /// A chain over the first `tokens` rows, at most the spec's. All chains share x and out.
  [[nodiscard]] Chain chain(int weight_set, std::int64_t tokens) const;

  /// Fills out with NaN, so that a row which a call skips cannot pass a check.
  void poison_output();

  [[nodiscard]] Device device() const { return device_; }

 private:
  ConstMatrix add_matrix(std::int64_t rows, std::int64_t columns, float scale);
  Layer add_layer(const LayerShape& shape);

  Device device_;
  BlockSpec spec_;
  Buffer out_;
  std::vector<Buffer> inputs_;
  std::vector<Chain> chains_;
};

}  // namespace tilepipe
