// What the cost model knows of a GPU, and the simulator of the links between several. The shipped
// descriptions lie in machines/.
#pragma once

#include <array>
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

  friend bool operator==(const Interconnect&, const Interconnect&) = default;
};

/// Measured thresholds for the settings that the cost model cannot judge.
struct PlanFit {
  int band_tokens = 0;      ///< In a raster band.
  int streamed_tokens = 0;  ///< Up to so many tokens, L2 evicts a chain's weights first.
  /// Below so many tokens for each weight, DRAM limits experts and groups. Experts are mixed from
  /// twice that up to `mixed_tokens`, beyond which it only crowds L2.
  int dram_bound_tokens = 0;
  int mixed_tokens = 0;
  int staggered_tokens = 0;    ///< From so many tokens on, the warpgroups are staggered.
  int window_kib = 0;          ///< Weights in flight with which half of the SMs saturate DRAM.
  int waiting_window_kib = 0;  ///< Deeper queues delay a late input by more than they gain.
  int finisher_lead = 0;

  friend bool operator==(const PlanFit&, const PlanFit&) = default;
};

/// One main loop of the Hopper kernel. Its times add to the machine's own.
struct LoopFit {
  double block_us = 0;
  double width_us = 0;  ///< Also for each K block, at the greatest width.
  double piece_us = 0;  ///< For each piece of K that a finisher adds.
  double hand_over_us = 0;
  int slot_kib = 0;  ///< A slot's fixed cost vanishes here. Smaller ones fill the ring better.
  int waiting_tokens = 0;  ///< Up to so many tokens, `waiting_window_kib` applies.
  int stagger_slots = 0;

  friend bool operator==(const LoopFit&, const LoopFit&) = default;
};

/// The portable kernel on one SM. Only ratios matter, and those are much the same on any GPU.
struct PortableFit {
  /// A K block in each of its main loops, by tokens and weight rows.
  double block_16x128_us = 0;
  double block_64x128_us = 0;
  double block_128x128_us = 0;
  double block_128x256_us = 0;
  double task_us = 0;
  double hand_over_us = 0;
  double sm_dram_gb_per_s = 0;
  double partial_gb_per_s = 0;
  int prefetch_kib = 0;
  int large_l2_sms = 0;  ///< With so many SMs, a chain prefetches twice as far.

  friend bool operator==(const PortableFit&, const PortableFit&) = default;
};

/// The decode kernel. decode_planner.cpp shows how these add up.
struct DecodeFit {
  /// A step of 16-bit weights, of FP8 ones with mma.sync, and of those with wgmma.
  double step_us = 0;
  double warp_step_us = 0;
  double warpgroup_step_us = 0;
  /// What a step takes longer for each token when two warps widen on one issue port.
  double shared_port_us = 0;
  double input_kib_us = 0;  ///< And for each KiB of its input.
  double task_us = 0;       ///< Between two tasks of a stage.
  /// What a stage's end costs for each token, each flag and each block at work.
  double token_us = 0;
  double flag_us = 0;
  double block_us = 0;
  double sm_dram_gb_per_s = 0;
  double prefetch_share = 0;  ///< Of the ring, which is full when a stage's input comes.
  double wave_overlap = 0;    ///< The share of a last wave's idle time that is not lost.
  /// The shares of DRAM's rate that are lost with all blocks idle, and with clusters under four.
  double idle_loss = 0;
  double cluster_loss = 0;
  double blend_us = 0;  ///< Within about so much of each other, two limits both count.
  int window_kib = 0;
  int waiting_window_kib = 0;
  double l2_gb_per_s = 0;  ///< For the weights and every tile's input together.
  /// With more tokens in a layer, sorting them by 16-bit expert is quicker in spite of its
  /// launches.
  int expert_layer_tokens = 0;

  friend bool operator==(const DecodeFit&, const DecodeFit&) = default;
};

/// cuBLASLt's route for 16-bit blocks. It is fitted to tell when that beats the Hopper kernel's
/// predicted time, so it shares that model's bias.
struct LibraryFit {
  double launch_us = 0;  ///< For each GEMM.
  double tflops = 0;
  double sharpness = 0;  ///< The norm that joins a GEMM's times for its bytes and its arithmetic.
  /// The pass for an activation that its epilogue lacks.
  double pass_us = 0;
  double pass_gb_per_s = 0;

  friend bool operator==(const LibraryFit&, const LibraryFit&) = default;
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
  /// From a piece's stored partials to the start of its finisher's adding them.
  double split_us = 0;
  /// The share that is lost of the time which a stage's last wave leaves to the next stage.
  double overlap_loss = 0;

  /// A file may leave out any figure of these five, which then is the H100's.
  PlanFit planning = {};
  std::array<LoopFit, kMainLoops.size()> main_loops = {};
  PortableFit portable = {};
  DecodeFit decode = {};
  LibraryFit cublaslt = {};

  std::optional<Interconnect> links = std::nullopt;

  [[nodiscard]] const LoopFit& fit(MainLoop loop) const {
    return main_loops[static_cast<int>(loop)];
  }
  friend bool operator==(const Machine&, const Machine&) = default;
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

/// What SMs can store to a peer. Where the file does not say, that is an H100's NVLink.
inline double link_gb_per_s(const Machine& machine) {
  return machine.links ? machine.links->store_gb_per_s : 369;
}

/// Makes machine_for() give this machine. Call it before any plan is made, or any thread starts.
void plan_for(const Machine& machine);

/// What to plan with: the machine from plan_for(), else the one that $TILEPIPE_MACHINE names, else
/// the shipped one that is closest to a GPU of this name.
const Machine& machine_for(std::string_view gpu_name);

/// Activations of half the size multiply at twice the rate.
double peak_tflops(const Machine& machine, MainLoop main_loop);

}  // namespace tilepipe
