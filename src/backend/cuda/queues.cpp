#include "backend/queues.hpp"

#include <algorithm>
#include <list>
#include <mutex>
#include <set>

#include "backend/cuda/runtime.hpp"
#include "backend/cuda/serial_order.hpp"
#include "backend/processor.hpp"
#include "kernels/exchange.hpp"

namespace tilepipe::gpu {
namespace {

/// Two calls at once could each hold SMs while they wait for kernels that the other keeps out, so
/// even those of different blocks take turns.
SerialOrder* order_on(int ordinal) {
  static std::mutex mutex;
  static auto* const orders = new std::map<int, SerialOrder>;  // Blocks may outlive main().
  const std::scoped_lock lock(mutex);
  return &orders->try_emplace(ordinal, ordinal).first->second;
}

void raise_priority(CUstream_st* stream, int steps_above_lowest) {
  int lowest = 0;
  int highest = 0;
  require(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "listing stream priorities");
  cudaStreamAttrValue value{};
  value.priority = std::max(highest, lowest - steps_above_lowest);
  require(cudaStreamSetAttribute(stream, cudaStreamAttributePriority, &value),
          "setting a stream's priority");
}

struct Queue {
  int ordinal;
  Stream stream;
  Event joined = make_event(ordinal);
  /// By step. Recording one again does not affect the waits that were already submitted.
  std::map<int, Event> ended = {};

  void mark(const Event& event) const {
    const CurrentDevice current(ordinal);
    record(event, stream.get());
  }
};

/// A stream that has joined a capture stays in it to its end, and serves nothing else meanwhile.
struct StreamSet {
  explicit StreamSet(const QueueSetup& setup)
      : forked(make_event(memory_of(setup.devices.front()).gpu)) {
    const int devices = static_cast<int>(setup.devices.size());
    for (int index = 0; index < devices * setup.queues_per_device; ++index) {
      const Processor& processor = setup.devices[index % devices];
      const int ordinal = memory_of(processor).gpu;
      const CurrentDevice current(ordinal);
      // A copy engine belongs to no partition.
      const auto* part = index < devices ? std::get_if<Partition>(&processor) : nullptr;
      queues.push_back({ordinal, part != nullptr ? part->make_stream() : make_stream(ordinal)});
      if (setup.favours_later && index < devices) raise_priority(queues.back().stream.get(), index);
    }
  }

  [[nodiscard]] bool is_free() const {
    return std::ranges::all_of(queues, [](const Queue& queue) {
      cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
      require(cudaStreamIsCapturing(queue.stream.get(), &status), "asking about a stream");
      return status == cudaStreamCaptureStatusNone;
    });
  }

  std::uint64_t capture = 0;  ///< Its latest.
  Event forked;
  std::vector<Queue> queues;
};

class StreamQueues final : public Queues {
 public:
  explicit StreamQueues(const QueueSetup& setup)
      : setup_(setup), home_(memory_of(setup.devices.front()).gpu), direct_(setup) {
    std::set<int> ordinals;
    for (const Processor& each : setup.devices) ordinals.insert(memory_of(each).gpu);
    for (const int ordinal : ordinals) {
      const CurrentDevice current(ordinal);
      require(kernels::load_exchange_kernels(), "loading kernels");
      orders_.push_back(order_on(ordinal));
    }
    captured_.emplace_back(setup);
  }

  void take_turn(CUstream_st* stream, std::shared_ptr<const void> owner,
                 const std::function<void()>& call) override {
    const RelaxedCapture relaxed;
    const Capture capture = capture_of(stream);
    if (capture.graph != nullptr && owner) keep_alive(capture.graph, std::move(owner));
    SerialOrder::run(orders_, home_, stream, capture, [&] {
      current_ = capture.graph == nullptr ? &direct_ : &streams_for(capture.id);
      call();
    });
  }

  /// Only the order of submission keeps a consumer behind the steps that it runs beside. A launch
  /// completion event would serialise the two, and in a graph it crashes cudaGraphUpload (driver
  /// 580).
  void fork_and_join(const Program& program, int first, int end, CUstream_st* origin,
                     const RunStep& run) override {
    std::vector<bool> is_awaited(end);
    int queue_count = 0;
    for (int index = first; index < end; ++index) {
      for (const int earlier : program[index].after) is_awaited[earlier] = true;
      queue_count = std::max(queue_count, program[index].queue + 1);
    }
    const std::span queues = std::span(current_->queues).first(queue_count);
    const auto submit = [&](int index) {
      Queue& queue = queues[program[index].queue];
      const CurrentDevice current(queue.ordinal);
      for (const int earlier : program[index].after) {
        wait_for(queues[program[earlier].queue].ended[earlier], queue.stream.get());
      }
      run(index, queue.stream.get());
      if (!is_awaited[index]) return;
      Event& event = queue.ended[index];
      if (!event) event = make_event(queue.ordinal);
      queue.mark(event);
    };

    record(current_->forked, origin);
    for (const Queue& queue : queues) wait_for(current_->forked, queue.stream.get());
    run_and_finish(
        [&] {
          for (int index = first; index < end; ++index) submit(index);
        },
        [&] {
          for (const Queue& queue : queues) {
            queue.mark(queue.joined);
            wait_for(queue.joined, origin);
          }
        });
  }

  void wait() const override { orders_.front()->wait(); }

  [[nodiscard]] CUstream_st* stream_of(int device) const override {
    return direct_.queues.empty() ? nullptr : direct_.queues[device].stream.get();
  }

 private:
  StreamSet& streams_for(std::uint64_t capture) {
    auto found = std::ranges::find(captured_, capture, &StreamSet::capture);
    if (found == captured_.end()) found = std::ranges::find_if(captured_, &StreamSet::is_free);
    if (found == captured_.end()) found = captured_.emplace(found, setup_);
    found->capture = capture;
    return *found;
  }

  QueueSetup setup_;
  int home_;
  std::vector<SerialOrder*> orders_;  ///< By rising ordinal.
  StreamSet direct_;
  std::list<StreamSet> captured_;
  StreamSet* current_ = nullptr;  ///< That of the turn.
};

}  // namespace

std::unique_ptr<Queues> make_queues(const QueueSetup& setup) {
  return std::make_unique<StreamQueues>(setup);
}

}  // namespace tilepipe::gpu
