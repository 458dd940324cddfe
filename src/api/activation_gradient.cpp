#include "api/activation_gradient.hpp"

#include "core/refuse.hpp"
#include "core/view.hpp"
#include "runtime/executor.hpp"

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

}  // namespace

void run_activation_gradient(const ActivationGradient& step, const Execution& execution) {
  validate_step(step);
  if (!is_empty(step.up)) execute("activation_gradient", step, execution);
}

}  // namespace tilepipe
