// A block's devices with their workspace and measured choices: all that blocks can share.
#pragma once

#include <atomic>
#include <map>

#include "backend/queues.hpp"
#include "parallel/capabilities.hpp"
#include "parallel/overrides.hpp"
#include "parallel/rank_memory.hpp"
#include "parallel/weights.hpp"
#include "runtime/misses.hpp"

namespace tilepipe {

/// One device, as this process sees it.
struct MeshDevice {
  std::optional<Processor> processor = std::nullopt;  ///< Only this process's own have one.
  Device device = {};
  Options options = {};
  Buffer launch_workspace = {};

  /// Peers reach all that follows. It is null for a rank that shares no memory.
  std::shared_ptr<void> memory = {};
  DeviceSignals* signals = nullptr;
  /// The flags and buffers of all plans lie over one another.
  std::span<std::uint32_t> flags = {};
  std::span<std::byte> scratch = {};
  std::span<std::uint64_t> inbox = {};  ///< For PeerSums.

  [[nodiscard]] Execution execution(CUstream_st* stream) const {
    return {device, stream, {launch_workspace.data(), launch_workspace.bytes()}, options};
  }
};

/// Stands in for a tensor of the caller's that cannot be used in place.
struct Staging {
  Buffer memory = {};
  Matrix x = {};
  Matrix residual = {};
  Matrix out = {};
};

struct Mesh {
  DType dtype = DType::kBFloat16;
  ChainShape shape = {};
  std::int64_t max_tokens = 0;
  std::string description = {};
  /// The same on all ranks, and different for each mesh.
  std::uint32_t identity = 0;
  MissScope miss_scope = {};
  /// These two go into the stamp that ranks compare.
  std::atomic<std::uint32_t> blocks = 0;
  std::atomic<std::uint32_t> refusals = 0;
  Capabilities capabilities = {};
  BuildOverrides overrides = {};

  /// Ahead of the memory, so that it is ended after the work that freeing waits for.
  std::shared_ptr<gpu::Nccl> nccl = {};
  std::vector<MeshDevice> devices = {};
  int home = 0;               ///< The member that holds the caller's tensors.
  int devices_asked_for = 1;  ///< Of this process.
  Staging staging = {};
  std::unique_ptr<Queues> queues = {};

  /// One for each choice. While the mesh is being built, one for each candidate strategy.
  std::vector<ParallelPlan> plans = {};
  std::vector<StrategyChoice> choices = {};
  /// By the token count at which they beat the heuristic's first choice.
  std::map<std::int64_t, gpu::CublasLtChoice> library_choices = {};

  [[nodiscard]] Device device() const { return devices[home].device; }
  [[nodiscard]] std::vector<int> local_devices() const;
};

struct ParallelBlock::State : std::enable_shared_from_this<State> {
  std::string_view operation;
  std::shared_ptr<Mesh> mesh;
  std::uint32_t number;  ///< Among the mesh's blocks.
  ShardStore weights = {};
  bool has_16_bit_values = true;  ///< Among its weights and biases.

  State(std::string_view name, std::shared_ptr<Mesh> devices);
  /// Waits for the calls that still read the weights.
  ~State();
  State(const State&) = delete;
  State& operator=(const State&) = delete;
};

/// Allocates for every strategy of the capabilities, and connects the devices. The chain has one
/// precision.
std::shared_ptr<Mesh> make_mesh(const Chain& chain, const ParallelSetup& setup,
                                const BuildOverrides& overrides, const Capabilities& capabilities,
                                Ranks& ranks);

struct BufferView {
  Matrix values = {};
  LinkFlags flags = {};
  TokenScales scales = {};  ///< With data, the values are bytes.
};

/// Where each of the plan's scratch buffers lies, with `max_tokens` rows.
std::vector<BufferView> scratch_of(const Mesh& mesh, const ParallelPlan& plan);

}  // namespace tilepipe
