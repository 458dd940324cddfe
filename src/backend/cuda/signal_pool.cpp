#include "backend/cuda/signal_pool.hpp"

#include <algorithm>
#include <bit>

#include "backend/cuda/graphs.hpp"
#include "backend/cuda/runtime.hpp"

namespace tilepipe::gpu {
namespace {

constexpr std::uint32_t kFewestFlags = 512;
constexpr std::size_t kBlockBytes = std::size_t{2} << 20;

}  // namespace

SignalSlot SignalPool::slot_for(cudaStream_t stream, bool is_capturing, int flag_count) {
  const Capture capture = is_capturing ? capture_of(stream) : Capture{};
  // A handle can be reused while its old stream still runs, and the per-thread one names many.
  unsigned long long stream_id = reinterpret_cast<std::uintptr_t>(stream);
  if (!is_capturing) require(cudaStreamGetId(stream, &stream_id), "asking about the stream");
  const Owner owner{capture.id, stream_id};

  const auto capacity =
      std::max(kFewestFlags, std::bit_ceil(static_cast<std::uint32_t>(flag_count)));
  const std::scoped_lock lock(mutex_);
  const auto found = owned_.find(owner);
  if (found != owned_.end() && found->second.flag_capacity >= capacity) return found->second;

  // A stream's outgrown slot may still be in use and is left behind; sizes double, so few are.
  const RelaxedCapture relaxed;
  const SignalSlot slot = take_slot(capacity, stream, is_capturing);
  if (is_capturing) {
    after_graph(capture.graph, [this, owner, slot] {
      const std::scoped_lock returning(returned_mutex_);
      returned_.emplace_back(owner, slot);
    });
  }
  return owned_[owner] = slot;
}

SignalSlot SignalPool::take_slot(std::uint32_t capacity, cudaStream_t stream, bool is_capturing) {
  collect_returned();
  // A used slot is as good as a new one: its epoch goes on from where it stopped.
  if (const auto used = free_.find(capacity); used != free_.end()) {
    return free_.extract(used).mapped();
  }
  const SignalSlot slot = carve(capacity);
  if (is_capturing) {
    // A graph must hold no memset and no wait. This blocks only while a new block is being zeroed.
    require(cudaEventSynchronize(zeroed_), "zeroing signal state");
  } else {
    require(cudaStreamWaitEvent(stream, zeroed_), "zeroing signal state");
  }
  return slot;
}

SignalSlot SignalPool::carve(std::uint32_t capacity) {
  const std::size_t bytes = sizeof(SignalHeader) + capacity * sizeof(std::uint32_t);
  if (bytes > unused_bytes_) {
    if (zeroed_ == nullptr) {
      require(cudaStreamCreateWithFlags(&zeroing_stream_, cudaStreamNonBlocking),
              "creating a stream");
      require(cudaEventCreateWithFlags(&zeroed_, cudaEventDisableTiming), "creating an event");
    }
    const std::size_t block_bytes = std::max(bytes, kBlockBytes);
    void* block = nullptr;
    require(cudaMalloc(&block, block_bytes), "allocating signal state");
    require(cudaMemsetAsync(block, 0, block_bytes, zeroing_stream_), "zeroing signal state");
    require(cudaEventRecord(zeroed_, zeroing_stream_), "zeroing signal state");
    unused_ = static_cast<char*>(block);
    unused_bytes_ = block_bytes;
  }
  auto* header = reinterpret_cast<SignalHeader*>(unused_);
  unused_ += bytes;
  unused_bytes_ -= bytes;
  return {header, reinterpret_cast<std::uint32_t*>(header + 1), capacity};
}

void SignalPool::collect_returned() {
  const std::scoped_lock lock(returned_mutex_);
  for (const auto& [owner, slot] : returned_) {
    owned_.erase(owner);
    free_.emplace(slot.flag_capacity, slot);
  }
  returned_.clear();
}

}  // namespace tilepipe::gpu
