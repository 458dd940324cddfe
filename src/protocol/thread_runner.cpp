#include <algorithm>
#include <future>
#include <utility>

#include "protocol/runner.hpp"

namespace tilepipe::protocol {
namespace {

class ThreadRunner final : public Runner {
 public:
  explicit ThreadRunner(const BuiltPipeline& pipeline)
      : pipeline_(pipeline), stages_(pipeline.placement.stages()) {
    close();
  }

  void run(CUstream_st* /*stream*/) override {
    try {
      run_stages();
    } catch (...) {
      close();
      throw;
    }
    close();
  }

  void wait() override {}
  RunFault& fault() override { return fault_; }

 private:
  /// No stage is still running when this ends, since a future of a thread waits for it.
  void run_stages() {
    const auto policy = pipeline_.setup.pipelined ? std::launch::async : std::launch::deferred;
    std::vector<std::future<void>> running;
    for (const int stage : pipeline_.launch_order) {
      if (stages_[stage].handle.tile_count == 0) continue;
      running.push_back(std::async(policy, [this, stage] { run_stage(stage); }));
    }
    for (std::future<void>& stage : running) stage.get();
  }

  void run_stage(int stage) {
    try {
      pipeline_.setup.stages[stage].launch({.handle = stages_[stage].handle});
    } catch (...) {
      // The others need not sit out their deadlines.
      for (const PlacedStage& other : stages_) {
        StageProgress& progress = *other.handle.progress;
        give_up({0, &progress.abandoned, progress.epoch});
      }
      throw;
    }
  }

  void close() {
    const bool is_bad_run = std::ranges::any_of(stages_, went_wrong);
    if (is_bad_run && std::exchange(fault_.is_raised, 1) == 0) {
      std::ranges::transform(stages_, fault_.stages, diagnose);
    }
    for (const PlacedStage& stage : stages_) close_stage(stage, is_bad_run);
  }

  const BuiltPipeline& pipeline_;
  const std::vector<PlacedStage>& stages_;
  RunFault fault_;
};

}  // namespace

std::unique_ptr<Runner> make_thread_runner(const BuiltPipeline& pipeline) {
  return std::make_unique<ThreadRunner>(pipeline);
}

}  // namespace tilepipe::protocol
