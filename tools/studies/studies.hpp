// The studies as the command sees them. Only a build with CUDA defines run().
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "findings.hpp"
#include "tilepipe/types.hpp"

namespace tilepipe::studies {

struct Topic {
  const char* name;
  const char* summary;
};

inline constexpr std::array<Topic, 8> kTopics{{
    {"threads", "One matrix product on one thread, and on up to all that fit"},
    {"memory", "Latency and bandwidth of each level, strides, host copies and bank conflicts"},
    {"warps", "Divergent branches; sums and scans by shuffles and in shared memory"},
    {"window", "A sliding-window sum, with and without a shared-memory tile"},
    {"ladder", "One GEMM, a step at a time, from the CPU to the library's kernel"},
    {"fusion", "An MLP block unfused, fused and pipelined, in FP32, BF16 and FP8"},
    {"link", "A producer whose tiles cross PCIe to the CPU: their order, and what the link costs"},
    {"machine", "Measures a machine file for the planner and the simulator"},
}};

struct Settings {
  Device device = Device::cuda();
  /// The command that runs the same study with `is_profiled`. Empty to go without counters.
  std::vector<std::string> profiled_command = {};
  /// This process runs under ncu, only to launch the kernels that are counted.
  bool is_profiled = false;
  /// For `machine`: the description whose other fields are kept. Empty for the closest shipped one.
  std::string base_machine = {};
};

Findings run(std::string_view name, const Settings& settings);

}  // namespace tilepipe::studies
