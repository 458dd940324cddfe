// The role that publishes finished tasks, so that the epilogue never waits for a fence.
#pragma once

#include "kernels/decode/block.cuh"

namespace tilepipe::kernels::decode {

/// One warp plays it. The block started at `start_ns`.
TILEPIPE_DEVICE void run_publisher(const auto& block, std::uint64_t start_ns) {
  const Parameters& parameters = block.parameters;
  block.for_each_task([&](const Assignment& next) {
    TaskRecord* record = block.record(next.ticket);
    if (record != nullptr) {
      record->worker = ptx::sm_number();
      record->worker_start_ns = start_ns;
      record->drawn_ns = now_ns();
    }
    const int number = published_flag(block.schedule(), next.task);
    const bool is_due =
        block.lane == 0 && number >= 0 && next.ticket != parameters.probe.dropped_ticket;
    std::uint32_t* flag = ptx::pinned(is_due ? parameters.signals.flags + number : nullptr);
    next.slot.wait(block.shared.task_stored);
    mark(record, &TaskRecord::stored_ns);
    if (flag != nullptr) publish(*flag, next.epoch);
    __syncwarp();
    mark(record, &TaskRecord::published_ns);
    block.release(next);
  });
}

}  // namespace tilepipe::kernels::decode
