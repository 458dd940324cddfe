// A pipeline's structures, each in the memory of the device that should hold it.
#pragma once

#include <vector>

#include "backend/buffer.hpp"
#include "backend/processor.hpp"
#include "protocol/close_run.hpp"
#include "protocol/dependencies.hpp"

namespace tilepipe::protocol {

/// The dependency array, the scoreboard and the queue's tail lie at the producer, and the queue's
/// slots at the consumer. So every atomic and every poll is local, and only pushes cross a link.
/// The counters are valid once one run without tiles has been closed.
class Placement {
 public:
  Placement(const PipelineSetup& setup, const Dependencies& dependencies);

  [[nodiscard]] const std::vector<PlacedStage>& stages() const { return stages_; }
  /// The same in the first stage's memory.
  [[nodiscard]] const PlacedStage* device_stages() const { return device_stages_; }
  /// Waits for the stage's device.
  [[nodiscard]] std::vector<TileTimes> download_times(int stage) const;

 private:
  template <typename T>
  T* place(Device device, const std::vector<T>& values);
  void place_inputs(const PipelineSetup& setup, int stage, const StageInputs& inputs);
  void place_dependents(const PipelineSetup& setup, int stage, const Dependencies& dependencies);

  std::vector<Buffer> buffers_;
  std::vector<Buffer> times_;
  std::vector<PlacedStage> stages_;
  const PlacedStage* device_stages_ = nullptr;
};

}  // namespace tilepipe::protocol
