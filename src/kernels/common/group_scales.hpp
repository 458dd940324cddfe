// Where the scales lie of a weight that is widened in registers. They are read in place.
#pragma once

#include <cstdint>

#include "core/formats.hpp"

namespace tilepipe::kernels {

/// The scales, or what lies beside them, from the weight's own first row on.
struct GroupArray {
  const std::uint8_t* data;  ///< Null for none.
  std::uint32_t row_bytes;
  std::uint32_t group_bytes;
  std::int64_t expert_bytes;
};

/// What a weight's bytes hold.
enum class Codes : std::uint8_t { kInteger, kE2M1, kE4M3, kE5M2 };

struct GroupScales {
  GroupArray scales;
  GroupArray secondary;
  int last_column;
  std::uint8_t group_shift;
  Codes codes;
  ScaleType scale_type;
  WideType wide_type;
};

}  // namespace tilepipe::kernels
