#include <algorithm>
#include <array>
#include <set>

#include "backend/cuda/peers.hpp"
#include "backend/cuda/runtime.hpp"
#include "backend/cuda/serial_order.hpp"
#include "backend/gpus.hpp"
#include "core/refuse.hpp"
#include "protocol/close_launch.hpp"
#include "protocol/runner.hpp"

namespace tilepipe::protocol {
namespace {

using gpu::require;

/// Equal splits of a GPU give the same partitions. About any others nothing is known.
bool may_share_sms(const Processor& one, const Processor& other) {
  if (memory_of(one) != memory_of(other)) return false;
  const auto* first = std::get_if<Partition>(&one);
  const auto* second = std::get_if<Partition>(&other);
  return first == nullptr || second == nullptr || first->sms() != second->sms() ||
         first->index() == second->index();
}

void connect_gpus(int from, int to) {
  const gpu::Reach reach = gpu::reach_of(from, to);
  if (reach != gpu::Reach::kFull) {
    refuse("Pipeline", "GPU {} has no {} the memory of GPU {}, but the protocol needs that", from,
           reach == gpu::Reach::kNone ? "access to" : "native atomics on", to);
  }
  gpu::enable_peer_access(from, to);
}

/// Where one stage is launched.
struct StageQueue {
  int stage = 0;
  int gpu = 0;
  int sms = 0;
  gpu::Stream stream = {};
  gpu::Event ended = {};
  /// Earlier stages that must end before this one starts.
  std::vector<cudaEvent_t> follows = {};
};

StageQueue make_queue(int stage, const Processor& processor) {
  const int ordinal = memory_of(processor).gpu;
  const gpu::Event ended = gpu::make_event(ordinal);
  if (const auto* partition = std::get_if<Partition>(&processor)) {
    return {stage, ordinal, partition->sms(), partition->make_stream(), ended};
  }
  return {stage, ordinal, gpu::properties(ordinal).sms, gpu::make_stream(ordinal), ended};
}

/// Stages are submitted producers first, and a stage is held back while an earlier one may need its
/// SMs. The earliest unfinished stage can therefore always run. That also makes it harmless if the
/// first launch of a kernel, which loads it, waits for those before it.
class GpuRunner final : public Runner {
 public:
  explicit GpuRunner(const BuiltPipeline& pipeline)
      : pipeline_(pipeline),
        home_(memory_of(pipeline.setup.stages.front().processor).gpu),
        order_(home_) {
    add_queues();
    const gpu::CurrentDevice current(home_);
    forked_ = gpu::make_event(home_);
    void* memory = nullptr;
    require(cudaHostAlloc(&memory, sizeof(RunFault), cudaHostAllocMapped | cudaHostAllocPortable),
            "allocating the record of faults");
    fault_.reset(new (memory) RunFault, [home = home_](RunFault* unused) {
      gpu::release_on(home, [unused] { cudaFreeHost(unused); });
    });
    // This also loads the closing kernel, while nothing spins.
    close(nullptr, /*traps=*/false);
  }

  ~GpuRunner() override { order_.wait(); }

  void run(CUstream_st* stream) override {
    const gpu::CurrentDevice current(home_);
    const gpu::Capture capture = gpu::capture_of(stream);
    if (capture.graph != nullptr) {
      gpu::keep_alive(capture.graph, std::make_shared<Placement>(pipeline_.placement));
      gpu::keep_alive(capture.graph, fault_);
    }
    const bool traps = capture.graph != nullptr && pipeline_.setup.on_timeout == OnTimeout::kError;
    gpu::SerialOrder::run(std::array{&order_}, home_, stream, capture, [&] {
      gpu::record(forked_, stream);
      std::size_t started = 0;
      // A launch that threw may have queued work, and the next run must come after that.
      gpu::run_and_finish(
          [&] {
            while (started < queues_.size()) start(queues_[started++]);
          },
          [&] {
            for (const StageQueue& queue : std::span(queues_).first(started))
              gpu::wait_for(queue.ended, stream);
            close(stream, traps);
          });
    });
  }

  void wait() override { gpu::synchronize(home_); }
  RunFault& fault() override { return *fault_; }

 private:
  [[nodiscard]] int stage_count() const { return static_cast<int>(pipeline_.setup.stages.size()); }

  void add_queues() {
    const PipelineSetup& setup = pipeline_.setup;
    std::set<int> gpus;
    for (const int stage : pipeline_.launch_order) {
      const Processor& processor = setup.stages[stage].processor;
      gpus.insert(memory_of(processor).gpu);
      if (setup.stages[stage].tile_count == 0) continue;
      StageQueue queue = make_queue(stage, processor);
      for (const StageQueue& earlier : queues_) {
        if (!setup.pipelined || may_share_sms(processor, setup.stages[earlier.stage].processor)) {
          queue.follows.push_back(earlier.ended.get());
        }
      }
      queues_.push_back(std::move(queue));
    }
    for (const int from : gpus) {
      for (const int to : gpus) {
        if (from != to) connect_gpus(from, to);
      }
    }
  }

  void start(const StageQueue& queue) {
    const gpu::CurrentDevice current(queue.gpu);
    cudaStream_t stream = queue.stream.get();
    require(cudaStreamWaitEvent(stream, forked_.get()), "ordering a stage");
    for (cudaEvent_t ended : queue.follows) {
      require(cudaStreamWaitEvent(stream, ended), "ordering a stage");
    }
    const StageHandle& handle = pipeline_.placement.stages()[queue.stage].handle;
    gpu::run_and_finish(
        [&] {
          pipeline_.setup.stages[queue.stage].launch({handle, stream, queue.sms});
        },
        [&] { gpu::record(queue.ended, stream); });
  }

  void close(cudaStream_t stream, bool traps) {
    require(launch_close(pipeline_.placement.device_stages(), stage_count(), fault_.get(), traps,
                         stream),
            "ending a pipeline's run");
  }

  const BuiltPipeline& pipeline_;
  int home_;
  gpu::SerialOrder order_;
  std::vector<StageQueue> queues_;
  gpu::Event forked_;
  std::shared_ptr<RunFault> fault_;
};

}  // namespace

std::unique_ptr<Runner> make_gpu_runner(const BuiltPipeline& pipeline) {
  return std::make_unique<GpuRunner>(pipeline);
}

}  // namespace tilepipe::protocol
