// Hooks for the tracer and for tests. A call with a probe runs a separate, instrumented kernel.
#pragma once

#include <cstdint>

#include "tilepipe/device/host_device.hpp"

namespace tilepipe {

/// One task's times on one SM or thread, in nanoseconds. A time that does not apply stays zero.
struct TaskRecord {
  std::uint64_t worker_start_ns;
  std::uint64_t drawn_ns;
  std::uint64_t taken_ns;       ///< The math warps turned to this task.
  std::uint64_t first_data_ns;  ///< Its first K block had arrived.
  std::uint64_t multiplied_ns;
  std::uint64_t reduced_ns;  ///< The other pieces' sums had been added.
  std::uint64_t stored_ns;
  std::uint64_t published_ns;
  std::uint64_t input_wait_ns;  ///< A duration: how long its loader was blocked on signals.
  std::uint64_t worker;
};

/// What a producer leaves out between a tile and its flags on another device.
enum class Omission : std::uint8_t { kNothing, kSystemFence, kWaitAndFences };

struct Probe {
  /// One record for each ticket and cluster rank, in the device's memory.
  TaskRecord* records = nullptr;
  /// This ticket never publishes its tile.
  int dropped_ticket = -1;
  /// Every third task of this stage sleeps for `delay_ns` before it stores.
  int delayed_stage = -1;
  int delay_ns = 0;
  /// Reads tiles without waiting for them: a deliberate fault that tests must catch.
  bool skip_waits = false;
  Omission omission = Omission::kNothing;  ///< Another one.

  [[nodiscard]] TILEPIPE_HOST_DEVICE bool delays(int stage, int ticket) const {
    return stage == delayed_stage && ticket % 3 == 0;
  }

  /// The same probe for a chain's next launch, which numbers its tickets and stages from zero.
  [[nodiscard]] Probe after(int tickets, int cluster_size, int stages) const {
    Probe next = *this;
    if (records != nullptr) next.records += std::int64_t{tickets} * cluster_size;
    next.dropped_ticket -= tickets;
    next.delayed_stage -= stages;
    return next;
  }
};

}  // namespace tilepipe
