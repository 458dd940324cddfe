// The simulated hardware: each GPU's memory and power, and its port on the switch.
#pragma once

#include <deque>

#include "plan/machine.hpp"
#include "sim/engine.hpp"

namespace tilepipe::sim {

/// What a call is spread over.
struct Devices {
  int count = 1;
  /// Parts of one GPU, which share its DRAM, L2 and power limit and have no link.
  bool are_partitions = false;
};

enum class Power : std::uint8_t {
  kSustained,  ///< Calls follow one another, so the GPU sits at its power limit.
  kBurst,      ///< One call on a rested GPU, which only `peak_tflops` holds back.
};

/// With the power limit that applies.
Machine limited_by(Machine machine, Power power);

/// The SMs of each device. Zero if the GPU does not split into so many partitions.
int sms_of_each(const Machine& machine, const Devices& devices);

/// The faster of NCCL's ring and its reduction inside the switch.
double all_reduce_us(const Interconnect& links, int ranks, double bytes);

/// Methods that take a latch start jobs, which it counts until they end.
class Node {
 public:
  enum class Mover : std::uint8_t { kSms, kCopyEngine };

  /// Several GPUs need a machine with links.
  Node(Engine& engine, const Machine& machine, const Devices& devices, Power power);

  /// The machine, with the SMs of one device and the power limit that applies.
  [[nodiscard]] const Machine& device() const { return device_; }
  [[nodiscard]] bool is_remote(int from, int to) const { return gpus_.size() > 1 && from != to; }
  /// What waiting for a step of another device adds.
  [[nodiscard]] double event_us() const;
  /// What moving bytes between SMs and DRAM asks of a GPU.
  [[nodiscard]] Demand traffic(double bytes) const;

  void compute(int device, double alone_us, const Demand& demand, Latch& done);
  /// A kernel that only reads and writes memory.
  void stream(int device, double bytes, Latch& done);
  /// A transfer shares the sender's port and the receiver's, and ends when it is through both.
  void send(int from, int to, double bytes, Mover mover, Latch& done);

 private:
  struct Gpu {
    Supply chip;
    Supply egress;
    Supply ingress;
  };

  Machine device_;
  std::deque<Gpu> gpus_;
};

}  // namespace tilepipe::sim
