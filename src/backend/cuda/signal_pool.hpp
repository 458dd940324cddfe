// One GPU's signal state. Launches that might overlap never share a slot.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <map>
#include <mutex>
#include <tuple>
#include <vector>

#include "plan/tickets.hpp"

namespace tilepipe::gpu {

/// A stream keeps its slot for good. A stream under capture gets another, which its graph owns and
/// gives back when destroyed. The memory is never freed, so no graph can outlive it.
///
/// It must itself never be destroyed: graphs call back into it until the process ends.
class SignalPool {
 public:
  /// A slot for a launch that is about to be queued on `stream`. The pool's GPU must be current.
  SignalSlot slot_for(cudaStream_t stream, bool is_capturing, int flag_count);

 private:
  /// A capture's id and its stream's handle, or zero and a stream's id.
  using Owner = std::tuple<std::uint64_t, std::uint64_t>;

  SignalSlot take_slot(std::uint32_t capacity, cudaStream_t stream, bool is_capturing);
  SignalSlot carve(std::uint32_t capacity);
  void collect_returned();

  std::mutex mutex_;
  std::map<Owner, SignalSlot> owned_;
  std::multimap<std::uint32_t, SignalSlot> free_;  ///< By capacity.
  char* unused_ = nullptr;
  std::size_t unused_bytes_ = 0;
  cudaStream_t zeroing_stream_ = nullptr;
  cudaEvent_t zeroed_ = nullptr;

  /// Apart from mutex_, which is held during CUDA calls that may wait for the driver's callbacks.
  std::mutex returned_mutex_;
  std::vector<std::pair<Owner, SignalSlot>> returned_;
};

}  // namespace tilepipe::gpu
