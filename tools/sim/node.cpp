#include "sim/node.hpp"

#include <algorithm>
#include <limits>

namespace tilepipe::sim {
namespace {

/// partitions() hands out whole clusters of eight.
constexpr int kPartitionStep = 8;

double chip_slowdown(std::size_t /*jobs*/, const Demand& load) {
  return slowdown(load);
}

/// Any one transfer can fill a port, so all get an equal share.
double port_slowdown(std::size_t jobs, const Demand& /*load*/) {
  return static_cast<double>(jobs);
}

}  // namespace

int sms_of_each(const Machine& machine, const Devices& devices) {
  if (!devices.are_partitions || devices.count == 1) return machine.sms;
  return machine.sms / devices.count / kPartitionStep * kPartitionStep;
}

double all_reduce_us(const Interconnect& links, int ranks, double bytes) {
  const double hop_us = links.ring_hop_us + transfer_us(bytes / ranks, links.ring_gb_per_s);
  return std::min(2 * (ranks - 1) * hop_us,
                  links.switch_us + transfer_us(bytes, links.switch_gb_per_s));
}

Machine limited_by(Machine machine, Power power) {
  if (power == Power::kBurst) {
    machine.power_tflops = machine.peak_tflops;
    machine.power_l2_gb_per_s = machine.power_dram_gb_per_s =
        std::numeric_limits<double>::infinity();
  }
  return machine;
}

Node::Node(Engine& engine, const Machine& machine, const Devices& devices, Power power)
    : device_(limited_by(machine, power)) {
  device_.sms = sms_of_each(machine, devices);
  for (int gpu = 0; gpu < (devices.are_partitions ? 1 : devices.count); ++gpu) {
    gpus_.push_back({{engine, chip_slowdown}, {engine, port_slowdown}, {engine, port_slowdown}});
  }
}

double Node::event_us() const {
  return gpus_.size() > 1 ? device_.links->event_us : device_.signal_us;
}

Demand Node::traffic(double bytes) const {
  return {transfer_us(bytes, device_.dram_gb_per_s), transfer_us(bytes, device_.l2_gb_per_s),
          transfer_us(bytes, device_.power_dram_gb_per_s) +
              transfer_us(bytes, device_.power_l2_gb_per_s)};
}

void Node::compute(int device, double alone_us, const Demand& demand, Latch& done) {
  gpus_[device % gpus_.size()].chip.start(alone_us, demand, done);
}

void Node::stream(int device, double bytes, Latch& done) {
  const double gb_per_s = std::min(device_.dram_gb_per_s, device_.sms * device_.sm_load_gb_per_s);
  compute(device, transfer_us(bytes, gb_per_s), traffic(bytes), done);
}

void Node::send(int from, int to, double bytes, Mover mover, Latch& done) {
  const Interconnect& links = *device_.links;
  const double alone_us =
      transfer_us(bytes, mover == Mover::kSms ? links.store_gb_per_s : links.copy_gb_per_s);
  gpus_[from].egress.start(alone_us, {}, done);
  gpus_[to].ingress.start(alone_us, {}, done);
}

}  // namespace tilepipe::sim
