// A strategy as a plain value: who holds which weights, and which steps each device runs. The
// executor, the simulator and the tests all read the same one.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/shape.hpp"
#include "plan/links.hpp"
#include "tilepipe/parallel.hpp"

namespace tilepipe {

struct Span {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  [[nodiscard]] std::int64_t size() const { return end - begin; }
  friend bool operator==(const Span&, const Span&) = default;
};

struct Topology {
  int devices = 1;
  /// Each device is a process that has x and needs y. Otherwise both lie on device 0.
  bool is_group = false;
  /// All devices read x as fast as device 0 does, so it is not copied.
  bool shares_memory = false;
  /// kTensor's all-reduce is NCCL's rather than a kSum step on each device.
  bool has_nccl = false;
  /// Within a process, no device can reach another's memory. Only kTensor runs, and only kCopy
  /// steps cross between devices.
  bool copies_by_driver = false;

  [[nodiscard]] bool keeps_steps_local() const { return has_nccl || copies_by_driver; }
};

/// A part of one layer's weights, and of its gate. Every device holds all biases.
struct Shard {
  int device = 0;
  int layer = 0;
  Span inputs = {};
  Span outputs = {};

  friend bool operator==(const Shard&, const Shard&) = default;
};

/// A [tokens, width] matrix in one device's memory.
struct BufferPlan {
  enum class Role : std::uint8_t {
    kScratch,
    kInput,     ///< The caller's x.
    kResidual,  ///< The caller's residual. A call may have none.
    kOutput,    ///< The caller's y.
  };
  Role role = Role::kScratch;
  int device = 0;
  std::int64_t width = 0;
  bool has_flags = false;  ///< Fused steps publish what they write here, and await what they read.
  bool is_fp8 = false;     ///< It holds bytes and TokenScales. Only fused products touch it.
};

/// Columns of a buffer. They start at a multiple of the precision's block_k().
struct Place {
  int buffer = 0;
  Span columns = {};
};

/// Where a product's columns go, from `first_column` on.
struct Delivery {
  Place target = {};
  std::int64_t first_column = 0;
};

/// A GEMM with one shard.
struct Product {
  int shard = 0;
  Span outputs = {};  ///< The shard's, or some of them.
  /// Without one, it reads the product before it, which then has no deliveries.
  std::optional<Place> input = std::nullopt;
  std::vector<Delivery> deliveries = {};
  /// Applies the layer's biases and activation. False for a partial sum.
  bool finishes = true;
};

struct Step {
  enum class Kind : std::uint8_t {
    kFused,  ///< `products` as one launch of the chain kernel, the last with `addends`.
    /// `products` as one chain on cuBLASLt, or with quantised weights on the chain kernel without
    /// links. Only the last delivers, to one place.
    kLibrary,
    /// `products` as one launch of the decode kernel. It adds up the last one's results over all
    /// devices (peer_sums.hpp), for those that deliver to the caller's y.
    kSummed,
    kSum,        ///< Adds `addends` in order, finishes `layer`, and writes all `targets`.
    kCopy,       ///< Copies the one addend to the one target, or zeros if there is none.
    kAllReduce,  ///< NCCL, in place on the one target. All devices' such steps are adjacent.
  };
  Kind kind = Kind::kFused;
  int device = 0;
  /// A kCopy that takes no SMs. It is in the device's second queue, beside its other steps.
  bool on_copy_engine = false;
  int micro_batch = 0;
  std::vector<Product> products = {};
  std::vector<Place> addends = {};
  /// Added last. Only the last layer has one, and that has no activation.
  std::optional<Place> residual = std::nullopt;
  std::vector<Place> targets = {};
  /// For kSum: whose bias and activation apply, and which of its columns these are.
  int layer = 0;
  Span columns = {};
  /// Earlier steps of other queues that must have ended.
  std::vector<int> after = {};
  /// Earlier steps of other devices whose tiles it awaits while they run.
  std::vector<int> beside = {};
};

/// Steps are submitted in this order, and wait only on earlier ones, so running them one at a time
/// works too. Only the kSummed steps of a group wait for one another. Each queue runs its own in
/// order. Only kAllReduce writes an element twice.
struct ParallelPlan {
  Strategy strategy = Strategy::kPipeline;
  Topology topology = {};
  ChainShape shape = {};  ///< Its token count is not used.
  int micro_batches = 1;
  std::vector<Shard> shards = {};
  std::vector<BufferPlan> buffers = {};
  std::vector<Step> steps = {};
  /// Takes this one's place where the decode kernel suits a call. It has the same shards.
  std::shared_ptr<const ParallelPlan> for_few_tokens = nullptr;
};

/// Shards and buffers do not depend on `micro_batches`. No layer's size may be zero. A device for
/// which the layers are too narrow gets no shard.
ParallelPlan make_parallel_plan(const ChainShape& shape, const Topology& topology,
                                Strategy strategy, int micro_batches = 1);

/// The values of `micro_batches` that are worth measuring.
std::vector<int> micro_batch_counts(const ParallelPlan& plan, std::int64_t tokens);

/// The most tokens of a plan's `for_few_tokens`. It may be zero.
std::int64_t most_summed_tokens(const ParallelPlan& plan);

/// Queues are numbered as their devices are. The copy engines' follow, if the plan uses any.
int queue_of(const ParallelPlan& plan, const Step& step);
int queue_count(const ParallelPlan& plan);

std::vector<Place> reads_of(const Step& step);
std::vector<Place> writes_of(const Step& step);

/// A step that multiplies FP8 activations, but gets 16-bit ones, first quantises its whole input.
bool has_row_pass(const ParallelPlan& plan, const Step& step);

/// The step's tokens. They start at a multiple of kTileRows, and may be none.
Span tokens_of(const ParallelPlan& plan, const Step& step, std::int64_t tokens);

/// A step with products as a chain, with `tokens` rows of its own.
ChainShape shape_of(const ParallelPlan& plan, const Step& step, std::int64_t tokens);

}  // namespace tilepipe
