#pragma once

#include "core/quantized_weight.hpp"
#include "kernels/common/group_scales.hpp"

namespace tilepipe::gpu {

inline kernels::GroupScales describe_scales(const WeightScales& weight, std::int64_t inputs) {
  using kernels::Codes;
  const ConstScales& scales = weight.scales;
  const FormatTraits format = traits(scales.recipe);
  const auto describe = [&](const auto& array, std::int64_t bytes) -> kernels::GroupArray {
    if (array.data == nullptr) return {};
    return {
        static_cast<const std::uint8_t*>(array.data) + weight.first_row * array.row_stride * bytes,
        static_cast<std::uint32_t>(weight.row_step * array.row_stride * bytes),
        static_cast<std::uint32_t>(array.column_stride * bytes), array.matrix_stride * bytes};
  };
  const Codes codes = format.code_type == CodeType::kInteger ? Codes::kInteger
                      : format.code_type == CodeType::kE2M1  ? Codes::kE2M1
                      : scales.format == Fp8Format::kE4M3    ? Codes::kE4M3
                                                             : Codes::kE5M2;
  return {describe(scales, bytes_per_scale(scales)),
          describe(scales.secondary, format.secondary_bytes()),
          static_cast<int>(inputs - 1),
          static_cast<std::uint8_t>(format.column_shift()),
          codes,
          format.scale_type,
          scales.scale_type};
}

/// Empty unless the weight's main loop widens it.
inline kernels::GroupScales describe_groups(const std::optional<WeightScales>& weight,
                                            std::int64_t inputs) {
  return traits(main_loop_of(weight)).widens_weights() ? describe_scales(*weight, inputs)
                                                       : kernels::GroupScales{};
}

}  // namespace tilepipe::gpu
