// The threads that play a launch's workers, and their signals.
#pragma once

#include <functional>
#include <mutex>

#include "plan/launch_request.hpp"
#include "plan/tickets.hpp"

namespace tilepipe::cpu {

int resident_threads(const Launch& launch);

using WorkerFunction = std::function<void(int thread, const SignalSlot&, const TicketSource&)>;

/// Calls `run` for each worker of the rules. Like an SM, a thread starts the next when its own has
/// left.
void run_workers(const Launch& launch, const TicketRules& rules, int flag_count,
                 const WorkerFunction& run);

/// The devices of a parallel call share one record.
std::unique_lock<std::mutex> lock_miss_records();

using MissReport = std::function<void(int flag, std::uint32_t seen)>;

/// False if one of the flags never came. The wait's time is added to `record`.
bool await_flags(const Deadline& deadline, std::uint32_t* flags, FlagRange range,
                 std::uint32_t epoch, const MissReport& report, TaskRecord& record);

}  // namespace tilepipe::cpu
