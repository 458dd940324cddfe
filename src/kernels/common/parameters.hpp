// What the host hands to every kernel that draws tickets.
#pragma once

#include <cstdint>

#include "core/activation.hpp"
#include "plan/missed_deadline.hpp"
#include "plan/norm_schedule.hpp"
#include "plan/probe.hpp"
#include "plan/ragged_schedule.hpp"
#include "plan/tickets.hpp"

namespace tilepipe::kernels {

enum class OperationKind : std::uint8_t { kChain, kLinkedChain, kExperts, kGroups };

struct LaunchParameters {
  SignalSlot signals;
  TicketRules rules;
  Schedule schedule;
  std::uint64_t timeout_ns;
  MissedDeadline* missed_deadline;
  float* partials;
  Probe probe;
  NormSchedule norm;
  ClampSteps clamp;

  [[nodiscard]] TILEPIPE_HOST_DEVICE Deadline deadline(std::uint32_t epoch) const {
    return {timeout_ns, &signals.header->abandoned, epoch};
  }
  /// For the one thread whose wait timed out.
  TILEPIPE_HOST_DEVICE void report(const Task& work, int flag, std::uint32_t epoch) const {
    record_miss(*missed_deadline, schedule, work, flag, epoch, observe(signals.flags[flag]));
  }
};

struct ExpertParameters {
  ExpertSchedule schedule;
  ConstMatrix results;  ///< The second layer's sorted rows.
  Matrix out;
  Choices choices;
};

}  // namespace tilepipe::kernels
