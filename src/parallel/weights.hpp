// The parts of a block's weights that this process's devices hold.
#pragma once

#include <array>
#include <vector>

#include "backend/buffer.hpp"
#include "plan/parallel_plan.hpp"

namespace tilepipe {

struct Mesh;

/// A hash of the biases, and of rows from all over each weight, whatever their layout. It blocks.
std::size_t fingerprint(const Chain& chain, Device source);

/// A chain whose layers have one precision. If those of the given one differ, or the devices cannot
/// multiply quantised weights, it has 16-bit copies of them. No linked launch takes 4 bits.
class UniformChain {
 public:
  /// Blocks. The weights lie on `source`, and so do their copies.
  UniformChain(const Chain& chain, Device source, bool takes_quantized);

  [[nodiscard]] const Chain& chain() const { return chain_; }

 private:
  Chain chain_;
  Buffer memory_;
};

class ShardStore {
 public:
  /// Copies what the plan needs and is not here yet. `chain`'s weights lie on `source`.
  void add(const Mesh& mesh, const ParallelPlan& plan, const Chain& chain, Device source);
  /// Frees the shards that none of the mesh's plans uses.
  void keep_only_used(const Mesh& mesh);

  /// Its weights have aligned rows, and its scales and biases follow their rows. It has no
  /// activation. A shard with a gate gives all of its outputs.
  [[nodiscard]] Layer layer_of(const Shard& shard, Span outputs) const;
  /// The layer's whole bias, dense and aligned, or null.
  [[nodiscard]] const void* bias_of(int device, int layer) const;
  [[nodiscard]] std::size_t bytes_on(int device) const;

 private:
  struct Stored {
    Shard shard;
    Buffer memory;
    Layer layer;
  };

  std::vector<Stored> shards_;
  std::array<std::array<Buffer, kMaxLayers>, kMaxDevices> biases_;
};

}  // namespace tilepipe
