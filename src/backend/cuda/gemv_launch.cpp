#include <bit>

#include "backend/cuda/backend.hpp"
#include "backend/cuda/group_scales.hpp"
#include "backend/cuda/runtime.hpp"
#include "backend/cuda/small_launch.hpp"
#include "kernels/gemv/parameters.hpp"

namespace tilepipe::gpu {

void launch_gemv(const ExpertGemv& request, const Execution& execution) {
  const Layer& layer = request.experts.chain.layers()[request.layer];
  const ExpertStrides& strides = request.experts.strides[request.layer];
  const WeightScales& scales = *layer.scales;
  kernels::gemv::Parameters parameters{
      .routing = request.routing,
      .input = request.input,
      .out = request.out,
      .gathers = request.layer == 0,
      .is_gated = layer.gate.has_value(),
      .split_shift = std::countr_zero(static_cast<unsigned>(request.splits)),
      .rows = {},
      .row_bytes = layer.weight.row_stride,
      .scale_row_step = scales.row_step,
      .bias_stride = layer.bias.value_or(ConstVector{}).stride,
      .bias_expert_stride = strides.bias,
      .groups = describe_scales({scales.scales}, layer.inputs()),
      .scale_row_shift = traits(scales.scales.recipe).row_shift(),
      .activation = layer.activation,
      .clamp = {layer.clamp}};
  for (int i = 0; i < kGemvLaneRows; ++i) {
    const bool is_gate = layer.gate && i % 2 == 0;
    const int column = layer.gate ? i / 2 : i;
    const std::optional<ConstVector>& bias = is_gate ? layer.gate_bias : layer.bias;
    parameters.rows[i] = {
        static_cast<const std::uint8_t*>((is_gate ? *layer.gate : layer.weight).data) +
            column * parameters.row_bytes,
        is_gate ? strides.gate : strides.weight,
        (is_gate ? *layer.gate_scales : scales).first_row + column * scales.row_step,
        bias ? static_cast<const std::uint16_t*>(bias->data) + column * bias->stride : nullptr};
  }
  const RelaxedCapture relaxed;  // The first launch loads the kernel.
  require(kernels::gemv::launch(request.experts.chain.dtype, parameters, request.most_tiles,
                                small_launch(execution)),
          "launching the experts");
}

}  // namespace tilepipe::gpu
