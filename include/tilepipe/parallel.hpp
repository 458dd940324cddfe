// MLP blocks and chains spread over several devices.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tilepipe/devices.hpp"
#include "tilepipe/options.hpp"
#include "tilepipe/scales.hpp"
#include "tilepipe/types.hpp"

namespace tilepipe {

enum class Strategy : std::uint8_t {
  kAuto,             ///< Measures the others, and takes the fastest for each range of tokens.
  kPipeline,         ///< Dependent GEMMs run at once on different devices, tile by tile.
  kMicroBatch,       ///< The same placement on cuBLASLt, in chunks of tokens.
  kTensor,           ///< Megatron-style on cuBLASLt, then an all-reduce.
  kTensorPipelined,  ///< Megatron-style, with the reduction inside the second GEMM.
  kHybrid,           ///< Pipelined pairs, with tensor parallelism over the pairs.
};

/// "auto", "pipeline", "micro_batch", "tensor", "tensor_pipelined" or "hybrid".
std::string_view name(Strategy strategy);
/// The inverse of name(). It throws InvalidArgument, which lists the known names.
Strategy parse_strategy(std::string_view text);

/// As in MlpArguments.
struct MlpWeights {
  DType dtype = DType::kBFloat16;
  ConstMatrix up = {};
  ConstMatrix down = {};
  Activation activation = Activation::kIdentity;
  std::optional<ConstMatrix> gate = std::nullopt;
  std::optional<ConstVector> up_bias = std::nullopt;
  std::optional<ConstVector> gate_bias = std::nullopt;
  std::optional<ConstVector> down_bias = std::nullopt;
  std::optional<ConstScales> up_scales = std::nullopt;
  std::optional<ConstScales> gate_scales = std::nullopt;
  std::optional<ConstScales> down_scales = std::nullopt;
};

/// As in ChainArguments.
struct ChainWeights {
  DType dtype = DType::kBFloat16;
  std::span<const ConstMatrix> weights = {};
  Activation activation = Activation::kIdentity;
  std::span<const std::optional<ConstScales>> scales = {};
};

class ParallelBlock;

struct ParallelSetup {
  /// One to eight, all of one kind. Empty with a group.
  std::vector<Processor> devices = {};
  /// Every rank builds its blocks, and calls them, in the same order with the same values. Ranks
  /// compare samples of those, and all throw if they differ.
  std::optional<Group> group = std::nullopt;
  Strategy strategy = Strategy::kAuto;
  std::int64_t max_tokens = 8192;
  Options options = {};
  /// A block of the same shape and setup, whose workspace and measured choice this one takes. Calls
  /// on the two are then ordered like calls on one.
  const ParallelBlock* share_with = nullptr;
  /// Where the weights lie, and the stream that last wrote them. They may be freed once built.
  Device weights_device = Device::cpu();
  CUstream_st* stream = nullptr;
};

/// The tensors lie on ParallelBlock::device(). `out` may be `x` or `residual` itself.
struct ParallelCall {
  ConstMatrix x = {};
  std::optional<ConstMatrix> residual = std::nullopt;
  Matrix out = {};
  CUstream_st* stream = nullptr;
  /// In place of the weights' dtype, if ParallelBlock::takes() it.
  std::optional<DType> dtype = std::nullopt;
};

/// What runs for the token counts above the previous choice's, up to `most_tokens`.
struct StrategyChoice {
  std::int64_t most_tokens = 0;
  Strategy strategy = Strategy::kPipeline;
  int micro_batches = 1;
};

/// Building one blocks the host and copies each device's share of the weights. A call behaves like
/// a kernel launch on its stream, and can be captured in a graph, which keeps the block alive.
class ParallelBlock {
 public:
  struct State;
  explicit ParallelBlock(std::shared_ptr<State> state) : state_(std::move(state)) {}

  void operator()(const ParallelCall& call) const;

  /// Where a call's tensors lie: the first device's memory, or this rank's.
  [[nodiscard]] Device device() const;
  /// A block that holds only quantised weights, and no bias, takes either dtype.
  [[nodiscard]] bool takes(DType dtype) const;
  [[nodiscard]] const std::vector<StrategyChoice>& choices() const;
  /// Why the block does not run as it was asked to. Empty if it does.
  [[nodiscard]] const std::string& fallback_reason() const;
  /// The memory that each device of this process holds for this block's weights.
  [[nodiscard]] std::vector<std::size_t> weight_bytes() const;

  /// For tilepipe's own tools.
  [[nodiscard]] State& state() const { return *state_; }

 private:
  std::shared_ptr<State> state_;
};

class ParallelMlp : public ParallelBlock {
 public:
  ParallelMlp(const MlpWeights& weights, const ParallelSetup& setup);
};

class ParallelChain : public ParallelBlock {
 public:
  ParallelChain(const ChainWeights& weights, const ParallelSetup& setup);
};

}  // namespace tilepipe
