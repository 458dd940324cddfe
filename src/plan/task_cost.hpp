// What one task of a stage costs before it competes with others, and how competing slows it.
#pragma once

#include <cmath>

namespace tilepipe {

/// Microseconds of the whole GPU's supply of each shared resource.
struct Demand {
  double dram = 0;
  double l2 = 0;
  double power = 0;
};

inline Demand operator+(const Demand& a, const Demand& b) {
  return {a.dram + b.dram, a.l2 + b.l2, a.power + b.power};
}

inline Demand operator*(double factor, const Demand& demand) {
  return {factor * demand.dram, factor * demand.l2, factor * demand.power};
}

/// For one cluster.
struct TaskCost {
  double start_us = 0;  ///< Before its first load, with the SM idle.
  double block_us = 0;  ///< One K block, when nothing shared is short.
  Demand block_demand = {};
  double ring_blocks = 1;  ///< How far the weights can run ahead of the product.
  double output_us = 0;    ///< From the finisher's complete accumulators to its stored tile.
  double partial_store_us = 0;
  double partial_load_us = 0;  ///< For one other piece.
};

/// The largest of the values, and up to 19% more where they are close: two limits that are nearly
/// reached together already hold each other up.
inline double soft_max(auto... values) {
  const auto square = [](double value) { return value * value; };
  return std::sqrt(std::sqrt(std::sqrt((... + square(square(square(values)))))));
}

/// How many times longer tasks take, when together they ask for `load` in each microsecond.
inline double slowdown(const Demand& load) {
  // Shared resources saturate more sharply than an SM's own limits.
  return std::sqrt(soft_max(1, load.dram * load.dram, load.l2 * load.l2, load.power * load.power));
}

inline double transfer_us(double bytes, double gb_per_s) {
  return bytes / (gb_per_s * 1e3);
}

}  // namespace tilepipe
