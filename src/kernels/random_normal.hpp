#pragma once

#include <cstdint>

#include "tilepipe/device/host_device.hpp"

namespace tilepipe::kernels {

/// Element `index` of a roughly normal sequence with mean zero and variance one. Timings need such
/// data: the power that a GEMM draws, and so the GPU's clock, depends on its bits.
TILEPIPE_HOST_DEVICE float random_normal(std::uint32_t seed, std::int64_t index) {
  // SplitMix64, with each seed 2^40 steps after the last.
  std::uint64_t bits =
      ((std::uint64_t{seed} << 40) + static_cast<std::uint64_t>(index) + 1) * 0x9E3779B97F4A7C15;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  bits ^= bits >> 31;

  // The sum of four uniform values has a variance of a third of their range squared.
  int sum = 0;
  for (int part = 0; part < 4; ++part) sum += static_cast<int>((bits >> (16 * part)) & 0xFFFF);
  constexpr float kRootOfThree = 1.7320508F;
  return static_cast<float>(sum - 2 * 0xFFFF) * (kRootOfThree / 0x10000);
}

}  // namespace tilepipe::kernels
