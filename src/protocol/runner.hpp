// Starts a pipeline's stages, on threads or on GPUs.
#pragma once

#include <memory>
#include <vector>

#include "protocol/placement.hpp"

namespace tilepipe::protocol {

/// Everything about a pipeline that stays the same from run to run.
struct BuiltPipeline {
  PipelineSetup setup;
  std::vector<int> launch_order;
  Placement placement;
};

class Runner {
 public:
  virtual ~Runner() = default;

  /// Launches the stages, then closes the run, even if a launch throws.
  virtual void run(CUstream_st* stream) = 0;
  /// Waits for all runs.
  virtual void wait() = 0;
  virtual RunFault& fault() = 0;
};

/// Both close a first run without tiles, and keep the reference.
std::unique_ptr<Runner> make_thread_runner(const BuiltPipeline& pipeline);
/// Throws InvalidArgument if the GPUs cannot reach one another.
std::unique_ptr<Runner> make_gpu_runner(const BuiltPipeline& pipeline);

}  // namespace tilepipe::protocol
