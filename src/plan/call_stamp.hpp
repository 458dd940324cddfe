// What the ranks of a group compare to find out whether they are in the same call. Otherwise each
// would add the others' partial results of another input to its own.
#pragma once

#include <cmath>
#include <cstdint>

#include "tilepipe/device/host_device.hpp"
#include "tilepipe/types.hpp"

namespace tilepipe {

inline constexpr int kStampSamples = 16;

/// All floats, so that NCCL can take the maximum of each.
struct CallStamp {
  float tokens;
  float tag;
  float samples[kStampSamples];  // NOLINT(modernize-avoid-c-arrays): indexed in kernels.
};

/// The samples are read on the device, so that a graph's replay compares that replay's input.
struct StampSource {
  DType dtype = DType::kBFloat16;
  std::uint32_t tokens = 0;
  std::uint32_t tag = 0;
  const std::uint16_t* samples[kStampSamples] = {};  // NOLINT(modernize-avoid-c-arrays)
};

/// `widen(dtype, bits)` converts a value.
template <typename Widen>
TILEPIPE_HOST_DEVICE CallStamp take_stamp(const StampSource& source, Widen widen) {
  constexpr std::uint32_t kExactInFloat = 1 << 24;
  constexpr float kLargestSample = 1e30F;
  CallStamp stamp{static_cast<float>(source.tokens % kExactInFloat),
                  static_cast<float>(source.tag % kExactInFloat),
                  {}};
  for (int i = 0; i < kStampSamples; ++i) {
    const float value = source.samples[i] == nullptr ? 0 : widen(source.dtype, *source.samples[i]);
    stamp.samples[i] = std::fabs(value) < kLargestSample ? value : 0;
  }
  return stamp;
}

TILEPIPE_HOST_DEVICE CallStamp negated(CallStamp stamp) {
  stamp.tokens = -stamp.tokens;
  stamp.tag = -stamp.tag;
  for (float& sample : stamp.samples) sample = -sample;
  return stamp;
}

/// Ranks that each compute the same x may round it differently, so samples need only be near: for
/// their own size, or for that of a typical one.
TILEPIPE_HOST_DEVICE bool is_same_call(const CallStamp& one, const CallStamp& other) {
  constexpr float kTolerance = 1.0F / 32;
  const auto size_of = [&](int i) {
    return std::fabs(one.samples[i]) + std::fabs(other.samples[i]);
  };
  float typical = 0;
  for (int i = 0; i < kStampSamples; ++i) typical += size_of(i) / kStampSamples;
  bool is_same = one.tokens == other.tokens && one.tag == other.tag;
  for (int i = 0; i < kStampSamples; ++i) {
    is_same &= std::fabs(one.samples[i] - other.samples[i]) <= kTolerance * (size_of(i) + typical);
  }
  return is_same;
}

}  // namespace tilepipe
