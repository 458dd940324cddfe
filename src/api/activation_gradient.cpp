#include "api/activation_gradient.hpp"

#include <cstdint>

#include "core/number_format.hpp"
#include "core/refuse.hpp"
#include "core/view.hpp"
#include "cuda/gpu.hpp"

#if TILEPIPE_HAS_CUDA
#include "cuda/runtime.hpp"
#include "kernels/pointwise.hpp"
#endif

namespace tilepipe {
namespace {

void validate_step(const ActivationGradient& step) {
  const auto fits = [&](const Matrix& view) {
    return view.rows == step.up.rows && view.columns == step.up.columns &&
           (is_empty(view) || view.columns == 1 || view.column_stride == 1) &&
           !overlaps_itself(view);
  };
  const bool gate_fits =
      step.gate.data == nullptr ||
      (fits(step.gate) && !may_overlap(step.gate, step.up) && !may_overlap(step.gate, step.hidden));
  if (!fits(step.up) || !fits(step.hidden) || may_overlap(step.up, step.hidden) || !gate_fits) {
    refuse("activation_gradient",
           "up is [{}, {}], and gate and hidden must be so too; all must have contiguous rows and "
           "lie apart",
           step.up.rows, step.up.columns);
  }
}

void step_back_on_cpu(const ActivationGradient& step) {
  const bool gated = step.gate.data != nullptr;
  for (std::int64_t row = 0; row < step.up.rows; ++row) {
    const auto row_of = [&](const Matrix& view) {
      return static_cast<std::uint16_t*>(view.data) + row * view.row_stride;
    };
    std::uint16_t* up = row_of(step.up);
    std::uint16_t* gate = gated ? row_of(step.gate) : up;
    std::uint16_t* hidden = row_of(step.hidden);
    for (std::int64_t i = 0; i < step.up.columns; ++i) {
      const GradientElement given{to_float(step.dtype, up[i]), to_float(step.dtype, gate[i]),
                                  to_float(step.dtype, hidden[i])};
      const GradientElement result = step_back(step.activation, gated, given);
      up[i] = from_float(step.dtype, result.up);
      if (gated) gate[i] = from_float(step.dtype, result.gate);
      if (step.wants_hidden) hidden[i] = from_float(step.dtype, result.hidden);
    }
  }
}

}  // namespace

void run_activation_gradient(const ActivationGradient& step, const Execution& execution) {
  validate_step(step);
  if (is_empty(step.up)) return;
  if (execution.device.is_cpu()) return step_back_on_cpu(step);
  gpu::properties(execution.device.gpu);  // Refuses a GPU that is not there.
#if TILEPIPE_HAS_CUDA
  const gpu::CurrentDevice current(execution.device.gpu);
  const gpu::RelaxedCapture relaxed;  // The first launch loads the kernel.
  gpu::require(kernels::launch_activation_gradient(step, execution.stream),
               "differentiating the activation");
#endif
}

}  // namespace tilepipe
