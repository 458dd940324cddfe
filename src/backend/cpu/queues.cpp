#include "backend/queues.hpp"

#include <algorithm>
#include <future>
#include <map>
#include <mutex>

namespace tilepipe::cpu {
namespace {

class ThreadQueues final : public Queues {
 public:
  void take_turn(CUstream_st* /*stream*/, std::shared_ptr<const void> /*owner*/,
                 const std::function<void()>& call) override {
    const std::scoped_lock lock(mutex_);
    call();
  }

  void fork_and_join(const Program& program, int first, int end, CUstream_st* /*origin*/,
                     const RunStep& run) override {
    // A thread that throws or never starts breaks its promises, which ends the waits on them.
    using Promises = std::map<int, std::promise<void>>;
    std::vector<std::shared_future<void>> ended(end);
    std::vector<std::future<void>> threads;
    std::map<int, Promises> promises;
    for (int index = first; index < end; ++index) {
      ended[index] = promises[program[index].queue][index].get_future().share();
    }
    const auto run_queue = [&](Promises&& given) {
      Promises own = std::move(given);
      for (auto& [index, promise] : own) {
        for (const int earlier : program[index].after) ended[earlier].wait();
        run(index, nullptr);
        promise.set_value();
      }
    };
    for (int index = first; index < end; ++index) {
      if (auto queue = promises.extract(program[index].queue)) {
        threads.push_back(std::async(std::launch::async, run_queue, std::move(queue.mapped())));
      }
    }
    for (std::future<void>& thread : threads) thread.get();
  }

  void wait() const override {}
  [[nodiscard]] CUstream_st* stream_of(int /*device*/) const override { return nullptr; }

 private:
  std::mutex mutex_;
};

}  // namespace

std::unique_ptr<Queues> make_queues() {
  return std::make_unique<ThreadQueues>();
}

}  // namespace tilepipe::cpu
