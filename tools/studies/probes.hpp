// The latency and bandwidth of each level of memory, which several studies need. Each probe checks
// what it has read.
#pragma once

#include <cstdint>

#include "lab.hpp"

namespace tilepipe::studies {

enum class Level : std::uint8_t { kShared, kL1, kL2, kDram };

const char* name(Level level);
/// A power of two that the level holds, and the one before it does not.
std::int64_t footprint_bytes(const Lab& lab, Level level);

struct Latency {
  double cycles;
  double ns;
};

/// One thread follows a chain of pointers through the 128-byte lines of `bytes`, a power of two.
Latency global_latency(Lab& lab, std::int64_t bytes);
Latency latency(Lab& lab, Level level);

/// What a kernel that only reads reaches, on all SMs or on one.
double read_gb_per_s(Lab& lab, Level level, bool on_one_sm = false);

}  // namespace tilepipe::studies
