#include "sim/experts.hpp"

#include <algorithm>

#include "plan/planner.hpp"

namespace tilepipe::sim {
namespace {

/// That none of a token's experts is among so many.
double chance_to_miss(const ExpertShape& shape, int held) {
  double chance = 1;
  for (int choice = 0; choice < shape.top_k; ++choice)
    chance *= std::max(0.0, 1 - static_cast<double>(held) / (shape.experts - choice));
  return chance;
}

double bytes_of_rows(const ExpertShape& shape, double rows) {
  return rows * static_cast<double>(shape.chain.layers().front().inputs * kElementBytes);
}

/// The sort, both GEMMs and the weighted sum, for `held` of the experts.
double experts_us(const Machine& machine, const ExpertShape& shape, int held) {
  ExpertShape own = shape;
  if (held < shape.experts) {
    own = {shape.chain, held, 1};
    own.chain.tokens = ceil_div(shape.slots() * held, shape.experts);
  }
  const auto summed_rows = static_cast<double>(own.slots() + shape.chain.tokens);
  return 2 * machine.launch_us +
         choose_timed_plan(own, {kHopperSpec, machine, machine.sms}).time_us +
         transfer_us(bytes_of_rows(shape, summed_rows), machine.dram_gb_per_s);
}

/// They read x in place, and share DRAM and power like one GPU with their SMs.
ExpertPhases on_partitions(Machine machine, const Devices& devices, const ExpertShape& shape) {
  machine.sms = devices.count * sms_of_each(machine, devices);
  // Each writes a result for every token, and a last kernel adds those.
  const auto rows = static_cast<double>(2 * devices.count * shape.chain.tokens);
  return {machine.signal_us, experts_us(machine, shape, shape.experts),
          machine.signal_us + machine.launch_us +
              transfer_us(bytes_of_rows(shape, rows), machine.dram_gb_per_s)};
}

}  // namespace

Timeline ExpertPhases::timeline(int devices) const {
  Timeline slices;
  for (int device = 0; device < devices; ++device) {
    Slice slice{.device = device, .index = -1};
    for (const auto& [what, us] :
         {std::pair{"dispatch", dispatch_us}, {"experts", experts_us}, {"combine", combine_us}}) {
      slice = {.device = device,
               .what = what,
               .index = slice.index + 1,
               .begin_us = slice.end_us,
               .end_us = slice.end_us + us};
      slices.push_back(slice);
    }
  }
  return slices;
}

ExpertPhases play_experts(const Conditions& conditions, const ExpertShape& shape,
                          Exchange exchange) {
  const int ranks = conditions.devices.count;
  const Machine machine = limited_by(conditions.machine, conditions.power);
  if (ranks == 1) return {.experts_us = experts_us(machine, shape, shape.experts)};
  if (conditions.devices.are_partitions) return on_partitions(machine, conditions.devices, shape);

  const Interconnect& links = machine.links.value();
  const int held = ceil_div(shape.experts, ranks);
  const double own_bytes =
      bytes_of_rows(shape, static_cast<double>(ceil_div(shape.chain.tokens, ranks)));
  const double multiply_us = experts_us(machine, shape, held);
  if (exchange == Exchange::kAllRows) {
    const double ring_us =
        machine.launch_us +
        (ranks - 1) * (links.ring_hop_us + transfer_us(own_bytes, links.ring_gb_per_s));
    return {ring_us, multiply_us, ring_us};
  }
  const double sent_us = transfer_us((ranks - 1) * (1 - chance_to_miss(shape, held)) * own_bytes,
                                     links.store_gb_per_s);
  // Three kernels send the choices, send the rows and meet. Two meet and fetch, and meet again.
  return {3 * machine.launch_us + sent_us + links.latency_us, multiply_us,
          2 * (machine.launch_us + links.latency_us) + sent_us};
}

}  // namespace tilepipe::sim
