#include "backend/cuda/portable_parameters.hpp"

#include "backend/cuda/common_parameters.hpp"

namespace tilepipe::gpu {
namespace {

namespace portable = kernels::portable;

portable::Strided strided(const void* data, std::int64_t stride) {
  return {static_cast<std::uint16_t*>(const_cast<void*>(data)), stride};
}

portable::Strided strided(const std::optional<ConstMatrix>& matrix, bool transposed = false) {
  if (!matrix) return {};
  return strided(matrix->data, transposed ? matrix->column_stride : matrix->row_stride);
}

portable::Strided strided(const std::optional<ConstVector>& vector) {
  return vector ? strided(vector->data, vector->stride) : portable::Strided{};
}

portable::Product product_of(const ConstMatrix& input, const ConstMatrix& weight,
                             const ConstMatrix& output, bool transposed) {
  return {strided(input),
          strided(weight, transposed),
          strided(output),
          static_cast<int>(weight.columns),
          static_cast<int>(weight.rows),
          transposed};
}

void describe_portable_stages(const LaunchRequest& request, portable::Parameters& parameters) {
  const BoundChain& bound = request.bound;
  for (int stage = 0; stage < request.schedule.stage_count; ++stage) {
    const int index = request.schedule.first_layer + stage;
    const Layer& layer = bound.chain.layers()[index];
    const bool transposed = bound.shape.layers()[index].transposed;
    parameters.products[stage] =
        product_of(bound.input(index), layer.weight, bound.outputs[index], transposed);
    parameters.extras[stage] = {
        .gate = strided(layer.gate, transposed),
        .bias = strided(layer.bias),
        .gate_bias = strided(layer.gate_bias),
        .residual =
            strided(index + 1 == bound.chain.layer_count ? bound.chain.residual : std::nullopt),
        .expert_strides =
            request.experts != nullptr ? request.experts->operands.strides[index] : ExpertStrides{},
        .activation = layer.activation};
  }
}

void describe_portable_groups(const GroupLaunch& groups, portable::Parameters& parameters) {
  parameters.operation = kernels::OperationKind::kGroups;
  parameters.groups = groups.schedule;
  for (int index = 0; index < groups.schedule.count; ++index) {
    const Chain& group = groups.chains[index];
    parameters.products[index] = product_of(group.x, group.layers().front().weight, group.out,
                                            groups.schedule.problems[index].transposed);
  }
}

}  // namespace

void describe_operands(const LaunchRequest& request, portable::Parameters& parameters) {
  parameters.dtype = request.bound.chain.dtype;
  describe_launch(request, parameters);
  if (request.groups != nullptr) return describe_portable_groups(*request.groups, parameters);
  describe_portable_stages(request, parameters);
  if (request.experts == nullptr) return;
  parameters.operation = kernels::OperationKind::kExperts;
  parameters.experts = describe_experts(request);
}

}  // namespace tilepipe::gpu
