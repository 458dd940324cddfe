#include "tilepipe/pipeline.hpp"

#include <algorithm>
#include <mutex>

#include "backend/gpus.hpp"
#include "core/chain.hpp"
#include "core/refuse.hpp"
#include "protocol/runner.hpp"
#include "protocol/tile_trace.hpp"

namespace tilepipe {
namespace protocol {
namespace {

void validate_setup(const PipelineSetup& setup) {
  if (setup.stages.empty() || setup.stages.size() > kMostStages) {
    refuse("Pipeline", "there are {} stages, but there must be 1 to {}", setup.stages.size(),
           kMostStages);
  }
  validate("Pipeline", {.timeout_s = setup.timeout_s, .on_timeout = setup.on_timeout});
  const bool is_on_cpu = memory_of(setup.stages.front().processor).is_cpu();
  for (int index = 0; index < std::ssize(setup.stages); ++index) {
    const PipelineStage& stage = setup.stages[index];
    const std::string name = describe_stage(setup, index);
    if (stage.tile_count < 0) {
      refuse("Pipeline", "{} has {} tiles, but needs zero or more", name, stage.tile_count);
    }
    if (!stage.launch) refuse("Pipeline", "{} has no launch function, but needs one", name);
    const Device device = memory_of(stage.processor);
    if (device.is_cpu() != is_on_cpu) {
      refuse("Pipeline", "only one of {} and {} is on the CPU, but all stages or none must be",
             describe_stage(setup, 0), name);
    }
    if (!is_on_cpu) gpu::properties(device.gpu);  // Throws if there is no such GPU.
  }
}

BuiltPipeline build_pipeline(PipelineSetup setup) {
  validate_setup(setup);
  Dependencies dependencies = find_dependencies(setup);
  Placement placement(setup, dependencies);
  return {std::move(setup), std::move(dependencies.launch_order), std::move(placement)};
}

std::unique_ptr<Runner> make_runner(const BuiltPipeline& pipeline) {
  if (!memory_of(pipeline.setup.stages.front().processor).is_cpu()) {
    return make_gpu_runner(pipeline);
  }
  return make_thread_runner(pipeline);
}

/// Empty for a stage that did nothing wrong.
std::string describe_fault(const PipelineSetup& setup, int stage, const StageFault& fault) {
  const auto tile_count = static_cast<std::uint32_t>(setup.stages[stage].tile_count);
  if (fault.finished == tile_count && fault.strays == 0) return {};
  std::string text = fmt::format("{} finished {} of its {} tiles", describe_stage(setup, stage),
                                 fault.finished, tile_count);
  if (fault.strays != 0) text += fmt::format(" and {} with ids out of range", fault.strays);
  if (fault.timed_out != 0) text += " and missed its deadline";
  if (fault.unready_tile != kNoTile) {
    text += fmt::format(" (tile {} got {} of its {} input tiles)", fault.unready_tile,
                        fault.arrived, fault.needed);
  }
  return text;
}

}  // namespace
}  // namespace protocol

struct Pipeline::State {
  explicit State(PipelineSetup setup)
      : built(protocol::build_pipeline(std::move(setup))), runner(protocol::make_runner(built)) {
    // The run that set the counters had no tiles, which is nobody's fault.
    runner->wait();
    runner->fault().is_raised = 0;
  }

  /// It waits for nothing.
  void throw_if_faulted() const {
    protocol::RunFault& fault = runner->fault();
    if (observe(fault.is_raised) == 0) return;
    std::string report;
    // In launch order, so that the cause comes before its effects.
    for (const int stage : built.launch_order) {
      const std::string text = protocol::describe_fault(built.setup, stage, fault.stages[stage]);
      if (!text.empty()) report += (report.empty() ? "" : "; ") + text;
    }
    publish(fault.is_raised, 0);
    throw TimeoutError("tilepipe.Pipeline: " + report);
  }

  const protocol::BuiltPipeline built;
  const std::unique_ptr<protocol::Runner> runner;
  std::mutex mutex;
};

Pipeline::Pipeline(PipelineSetup setup) : state_(std::make_unique<State>(std::move(setup))) {}
Pipeline::~Pipeline() = default;
Pipeline::Pipeline(Pipeline&&) noexcept = default;
Pipeline& Pipeline::operator=(Pipeline&&) noexcept = default;

void Pipeline::run(CUstream_st* stream) {
  const std::scoped_lock lock(state_->mutex);
  const PipelineSetup& setup = state_->built.setup;
  const bool is_loud = setup.on_timeout == OnTimeout::kError;
  if (is_loud) state_->throw_if_faulted();
  state_->runner->run(stream);
  if (is_loud && memory_of(setup.stages.front().processor).is_cpu()) state_->throw_if_faulted();
}

void Pipeline::check() {
  const std::scoped_lock lock(state_->mutex);
  try {
    state_->runner->wait();
  } catch (const DeviceError&) {
    state_->throw_if_faulted();  // A bad run in a graph's replay is a CUDA error.
    throw;
  }
  state_->throw_if_faulted();
}

std::vector<TileTimes> Pipeline::times(int stage) const {
  const PipelineSetup& setup = state_->built.setup;
  if (!setup.traced) refuse("Pipeline", "times were asked for, but the setup's traced is false");
  if (stage < 0 || stage >= std::ssize(setup.stages)) {
    refuse("Pipeline", "the times of stage {} were asked for, but there are {} stages", stage,
           setup.stages.size());
  }
  const std::scoped_lock lock(state_->mutex);
  state_->runner->wait();
  return state_->built.placement.download_times(stage);
}

std::string Pipeline::trace() const {
  const PipelineSetup& setup = state_->built.setup;
  std::vector<protocol::TracedStage> stages;
  for (int stage = 0; stage < std::ssize(setup.stages); ++stage) {
    stages.push_back({protocol::describe_stage(setup, stage), times(stage)});
  }
  return protocol::to_trace_events(stages);
}

}  // namespace tilepipe
