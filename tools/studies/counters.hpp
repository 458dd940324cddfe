// Hardware counters, read by running a program under Nsight Compute.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace tilepipe::studies {

/// The program launches a kernel of this name after each group of kernels.
inline constexpr const char* kGroupEndKernel = "end_counted_group";

struct Counters {
  /// For each group, each metric in base units, summed over the group's kernels.
  std::vector<std::vector<double>> groups = {};
  /// Why there are none, in words for the user.
  std::string why_missing = {};
};

/// Counts what `command` launches after cudaProfilerStart(). It leaves the GPU's clocks alone.
Counters read_counters(const std::vector<std::string>& command,
                       const std::vector<std::string>& metrics, std::size_t groups,
                       double limit_s = 45);

}  // namespace tilepipe::studies
