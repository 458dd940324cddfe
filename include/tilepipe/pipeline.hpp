// Runs your own dependent kernels at once, tile by tile. They call the functions of
// device/block.cuh or device/protocol.hpp.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "tilepipe/device/stage_handle.hpp"
#include "tilepipe/devices.hpp"

namespace tilepipe {

/// From `begin` up to, but not including, `end`.
struct IndexRange {
  std::int64_t begin = 0;
  std::int64_t end = 0;
};

/// A rectangle of a matrix, or a range of a vector. It may reach past the buffer's edges.
struct BufferRegion {
  /// Only a name: regions can overlap only if they give the same pointer.
  const void* buffer = nullptr;
  IndexRange rows = {};
  IndexRange columns = {0, 1};
};

/// A tile waits for the tiles that write what it reads. Buffers that no stage writes can be left
/// out. No two tiles may write the same element.
struct TileAccess {
  std::vector<BufferRegion> reads = {};
  std::vector<BufferRegion> writes = {};
};

struct StageLaunch {
  StageHandle handle = {};
  CUstream_st* stream = nullptr;  ///< Null on the CPU.
  int sms = 1;                    ///< Those of the stage's processor, to size a persistent grid.
};

struct PipelineStage {
  std::string name = {};  ///< For errors and traces.
  Processor processor = Device::cpu();
  int tile_count = 0;
  /// Asked once for each tile, while the pipeline is built. It may be empty.
  std::function<TileAccess(int tile)> access = {};
  /// Launches the kernel on the given stream, with its GPU current, and must not wait for it. On
  /// the CPU it has a thread to itself and does the work. A stage without tiles is not launched.
  std::function<void(const StageLaunch&)> launch = {};
};

/// A dependency that the regions do not show. Stages are named by their place in the list.
struct TileEdge {
  int producer_stage = 0;
  int producer_tile = 0;
  int consumer_stage = 0;
  int consumer_tile = 0;
};

struct PipelineSetup {
  /// One to 64, in any order, either all on the CPU or all on GPUs. Stages that share SMs run one
  /// after another, since a waiting block could keep the block that it waits for from starting.
  std::vector<PipelineStage> stages = {};
  std::vector<TileEdge> edges = {};
  /// False starts each stage only when the one before has ended, as a profiler needs.
  bool pipelined = true;
  /// Records each tile's times.
  bool traced = false;
  /// How long take_tile() waits before its stage gives up.
  double timeout_s = kLongTimeoutS;
  /// For a run that leaves tiles unfinished. With kNan their output stays unwritten.
  OnTimeout on_timeout = OnTimeout::kError;
};

/// Building one and destroying one block the host. A graph keeps alive what its runs use.
class Pipeline {
 public:
  /// Throws InvalidArgument for a cycle, a tile id out of range or an element with two writers.
  explicit Pipeline(PipelineSetup setup);
  ~Pipeline();
  Pipeline(Pipeline&&) noexcept;
  Pipeline& operator=(Pipeline&&) noexcept;

  /// Behaves like one kernel launch on `stream`, which belongs to the first listed stage's GPU, and
  /// can be captured in a graph. Runs and replays take turns, on whichever streams. On the CPU it
  /// returns when done.
  void run(CUstream_st* stream = nullptr);

  /// Waits for the GPU. Throws TimeoutError, once, if a run left tiles unfinished. Later runs work.
  void check();

  /// Waits for the GPU, and gives the last run's times for each tile of a stage.
  [[nodiscard]] std::vector<TileTimes> times(int stage) const;
  /// The same for all stages, in Chrome's JSON format of trace events, which Perfetto opens.
  [[nodiscard]] std::string trace() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tilepipe
