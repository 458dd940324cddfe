#include "sim/partitions.hpp"

#include <algorithm>

namespace tilepipe::sim {
namespace {

/// On an H100, the GB/s of two partitions that read and write, over those of one kernel that reads.
constexpr double kSharedDramShare = 2735.0 / 3170;
/// On an H100, a graph's kernels on eight partitions start over 4.5 us.
constexpr double kDispatchUs = 4.5 / 7;

}  // namespace

Machine shared_by_partitions(Machine machine, Power power) {
  machine.dram_gb_per_s *= kSharedDramShare;
  // The clock follows the load far more slowly than a call runs. So a partition gains no speed from
  // the power that another leaves while it waits.
  if (power == Power::kSustained) {
    machine.sm_tflops = std::min(machine.sm_tflops, machine.power_tflops / machine.sms);
  }
  return machine;
}

double Dispatcher::delay_us(double now_us, int entries) {
  free_at_us_ = std::max(free_at_us_, now_us) + entries * kDispatchUs;
  return free_at_us_ - now_us;
}

}  // namespace tilepipe::sim
