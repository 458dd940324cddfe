// What the cost model knows of a GPU, and the simulator of the links between several. The shipped
// descriptions lie in machines/.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/shape.hpp"

namespace tilepipe {

/// A switch that joins GPUs. Each has one port, whose two directions do not slow each other.
struct Interconnect {
  int gpus = 0;
  /// What one direction of a port carries, from SMs and from a copy engine.
  double store_gb_per_s = 0;
  double copy_gb_per_s = 0;
  /// From a flag's store until the peer can see it.
  double latency_us = 0;
  /// What signalling a tile costs its sender, once the tile has left.
  double fence_us = 0;
  /// From a kernel's end until a stream that waits for it on another GPU goes on.
  double event_us = 0;

  /// NCCL's all-reduce as a ring: its bus bandwidth, and the latency of each of its hops.
  double ring_gb_per_s = 0;
  double ring_hop_us = 0;
  /// The same inside the switch: the rate for the message's own bytes, and the fixed cost.
  double switch_gb_per_s = 0;
  double switch_us = 0;
};

struct Machine {
  std::string name;
  int sms = 0;
  /// What a kernel that only reads reaches.
  double dram_gb_per_s = 0;
  /// The best short burst of a 16-bit GEMM. With the bandwidth above it sets the floor.
  double peak_tflops = 0;

  double l2_gb_per_s = 0;
  /// One SM's own limits, with the rest of the GPU idle.
  double sm_tflops = 0;
  double sm_load_gb_per_s = 0;
  double sm_store_gb_per_s = 0;

  /// The rate at which each activity alone would reach the power limit. Their shares add up.
  double power_tflops = 0;
  double power_l2_gb_per_s = 0;
  double power_dram_gb_per_s = 0;

  double launch_us = 0;
  double signal_us = 0;
  double load_us = 0;
  /// The fixed costs of a task, of a ring slot and of a K block.
  double task_us = 0;
  double slot_us = 0;
  double block_us = 0;
  /// Tasks that start together end this fraction of their time apart, when DRAM is the limit.
  double finish_spread = 0;
  /// From a piece's stored sums to the start of its finisher's adding them.
  double split_us = 0;
  /// The share that is lost of the time which a stage's last wave leaves to the next stage.
  double overlap_loss = 0;

  std::optional<Interconnect> links = std::nullopt;
};

/// Parses a machine file, or the report of the study that measured one. Throws InvalidArgument,
/// which names a wrong or missing field.
Machine parse_machine(std::string_view json_text);

/// Where figures come from, by names such as "sms" and "links.gpus".
using MachineSources = std::map<std::string, std::string>;

/// The text of a machine file. The figures that `sources` lacks are credited to `other_source`.
std::string machine_text(const Machine& machine, const MachineSources& sources,
                         const std::string& other_source);

/// The names of the files in machines/, without their ending.
std::vector<std::string_view> shipped_machine_names();
std::optional<Machine> find_shipped_machine(std::string_view name);

/// A shipped machine or a file. Throws InvalidArgument, which says that `setting` gave the name.
Machine load_machine(const std::string& name, std::string_view setting);

/// Makes machine_for() give this machine. Call it before any plan is made, or any thread starts.
void plan_for(const Machine& machine);

/// What to plan with, for `sms` SMs: the machine from plan_for(), else the one that
/// $TILEPIPE_MACHINE names, else the shipped one that is closest to a GPU of this name.
Machine machine_for(std::string_view gpu_name, int sms);

/// FP8 multiplies at twice the rate. MXFP8 weights are multiplied in 16 bits.
double peak_tflops(const Machine& machine, Precision precision);

/// The larger of the time to move the fewest bytes and the time to do the arithmetic.
double floor_us(const Machine& machine, const ChainShape& shape);

}  // namespace tilepipe
