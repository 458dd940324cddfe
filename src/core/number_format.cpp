#include "core/number_format.hpp"

#include <Eigen/Core>

namespace tilepipe {

using Eigen::numext::bit_cast;

float to_float(DType dtype, std::uint16_t bits) {
  return dtype == DType::kBFloat16 ? static_cast<float>(bit_cast<Eigen::bfloat16>(bits))
                                   : static_cast<float>(bit_cast<Eigen::half>(bits));
}

std::uint16_t from_float(DType dtype, float value) {
  return dtype == DType::kBFloat16 ? bit_cast<std::uint16_t>(Eigen::bfloat16(value))
                                   : bit_cast<std::uint16_t>(Eigen::half(value));
}

}  // namespace tilepipe
