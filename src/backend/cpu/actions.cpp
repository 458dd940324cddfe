#include <algorithm>
#include <chrono>
#include <thread>

#include "backend/backend.hpp"
#include "backend/cpu/backend.hpp"
#include "backend/cpu/exchange.hpp"
#include "backend/cpu/quantize.hpp"
#include "backend/cpu/router.hpp"
#include "backend/cpu/rows.hpp"
#include "core/number_format.hpp"

namespace tilepipe::cpu {
namespace {

template <typename Element>
void copy_as(const ConstMatrix& source, const Matrix& target) {
  const auto* from = static_cast<const Element*>(source.data);
  auto* to = static_cast<Element*>(target.data);
  for (std::int64_t row = 0; row < target.rows; ++row) {
    for (std::int64_t column = 0; column < target.columns; ++column) {
      to[row * target.row_stride + column * target.column_stride] =
          from == nullptr ? 0 : from[row * source.row_stride + column * source.column_stride];
    }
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

void copy(const Copy& copy) {
  if (copy.element_bytes == 1) return copy_as<std::uint8_t>(copy.source, copy.target);
  copy_as<std::uint16_t>(copy.source, copy.target);
}

void run(const Action& action) {
  const auto needs_a_gpu = [] { throw std::logic_error("tilepipe: this step needs a GPU"); };
  std::visit(
      Overloaded{
          [](std::monostate) {},
          [](const KernelLaunch& each) { each.backend->launch(*each.request); },
          [](const DecodeKernelLaunch& each) { launch_decode(*each.request); },
          [](const StreamPass& each) {
            for (int token = 0; token < each.operands.input.rows; ++token)
              add_norm(each.dtype, each.operands, token, /*is_poisoned=*/false);
          },
          [](const Copy& each) { copy(each); },
          [](const RowPass& each) {
            normalize(each.dtype, each.operands, 0, static_cast<int>(each.operands.source.rows));
          },
          [](const GatePass& each) { apply_gate(each.dtype, each.activation, each.operands); },
          [](const ScaledRows& each) { scale(each); },
          [](const LogitProduct& each) { multiply(each); },
          [](const ExpertChoice& each) {
            for (int token = 0; token < each.tokens; ++token)
              choose_experts(each, token, /*is_poisoned=*/false);
          },
          [](const GatedSum& each) { add_gated(each); },
          [](const ExpertSort& each) { route(each.choices, each.schedule); },
          [](const GemvLaunch& each) { launch_gemv(*each.request); },
          [](const WeightedSum& each) {
            for (int token = 0; token < each.out.rows; ++token)
              combine(each, {token, 0, static_cast<int>(each.out.columns), {0, 0}}, true);
          },
          [](const QuantizeArguments& each) { quantize(each); },
          [](const DequantizeArguments& each) { dequantize(each); },
          [](const ActivationGradient& each) { step_back_on_cpu(each); },
          [](const Entry& each) { enter(each); },
          [](const RankBarrier& each) { pass_barrier(each); },
          [](const SumAfterBarrier& each) {
            if (each.barrier.own != nullptr) pass_barrier(each.barrier);
            add_up(each.sum);
          },
          [](const SharedChoices& each) {
            for (int slot = 0; slot < each.slots(); ++slot)
              each.share(slot, [&](std::uint16_t bits) { return to_float(each.dtype, bits); });
          },
          [](const Exit& each) { leave(each); },
          [](const DriverCopy& each) { copy(each.copy); },
          [](const Fill& each) { std::ranges::fill(each.words, each.value); },
          [](const Sleep& each) {
            std::this_thread::sleep_for(std::chrono::nanoseconds(each.duration_ns));
          },
          [&](const LibraryChain&) { needs_a_gpu(); },
          [&](const AllReduce&) { needs_a_gpu(); },
      },
      action);
}

}  // namespace tilepipe::cpu
