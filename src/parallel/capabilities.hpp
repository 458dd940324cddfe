// Which strategies a set of devices can run, as a pure function of what was found out about them.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "backend/cuda/peers.hpp"
#include "plan/parallel_plan.hpp"

namespace tilepipe {

struct DeviceFacts {
  int count = 1;
  bool is_group = false;
  bool shares_memory = false;
  bool is_one_host = true;
  /// Zero for the CPU.
  std::array<int, kMaxDevices> compute_capability = {};
  /// What the first index's device can do with the second's memory.
  std::array<std::array<gpu::Reach, kMaxDevices>, kMaxDevices> reach = {};
  /// Each says why, and is empty unless that is known.
  std::string transfer_failure = {};
  /// Of NCCL between ranks, and of the driver's copies within a process.
  std::string fallback_failure = {};
  bool has_corrupt_link = false;  ///< A self-test has failed.
};

struct Capabilities {
  /// It has one device, and is no group, if the first device or each rank must work alone.
  Topology topology = {};
  /// The devices read and write one another's memory. Otherwise the driver or NCCL moves all data.
  bool has_links = true;
  /// The candidates. The others' results are checked against the first's.
  std::vector<Strategy> strategies = {};
  /// Empty if the block runs as it was asked to.
  std::string fallback_reason = {};
  /// Every device can multiply quantised weights.
  bool takes_quantized = false;
  bool has_corrupt_link = false;
};

Capabilities decide(const DeviceFacts& facts, Strategy asked, Kernel kernel);

/// It runs the chain kernel, whose tiles signal one another.
bool is_fused(Strategy strategy);

}  // namespace tilepipe
