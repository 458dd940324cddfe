// What partitions of one GPU pay, and whole GPUs do not.
#pragma once

#include "sim/node.hpp"

namespace tilepipe::sim {

/// The GPU's figures while several partitions use it.
Machine shared_by_partitions(Machine machine, Power power);

/// Starts the graph nodes of all partitions, one after another.
class Dispatcher {
 public:
  /// Queues nodes, or waits for other queues, at `now_us`. Returns the time until all are through.
  double delay_us(double now_us, int entries);

 private:
  double free_at_us_ = 0;
};

}  // namespace tilepipe::sim
