#include "api/tune.hpp"

#include <chrono>
#include <cmath>

#include "api/backends.hpp"
#include "api/ragged_testbed.hpp"
#include "api/testbed.hpp"
#include "core/chain_parts.hpp"
#include "core/refuse.hpp"
#include "core/slice.hpp"
#include "cuda/graph_timer.hpp"
#include "plan/planner.hpp"
#include "plan/portable_planner.hpp"
#include "plan/ragged_planner.hpp"
#include "tune/tuner.hpp"

namespace tilepipe {
namespace {

constexpr std::string_view kOperation = "tune";
constexpr int kPlanCandidates = 96;

void refuse_unless_tunable(const ChainShape& shape, const Execution& execution, double budget_s) {
  const Options& options = execution.options;
  validate(kOperation, options);
  if (!std::isfinite(budget_s) || budget_s <= 0) {
    refuse(kOperation, "budget_s is {}, but must be positive and finite", budget_s);
  }
  if (options.max_sms || !options.pipelined) {
    refuse(kOperation, "{}, but only pipelined calls on the whole GPU take a tuned choice",
           options.max_sms ? fmt::format("max_sms is {}", *options.max_sms) : "pipelined is false");
  }
  for (const LayerShape& layer : shape.layers()) {
    if (shape.tokens > 0 && layer.inputs > 0 && layer.outputs > 0) continue;
    refuse(kOperation, "a layer takes {} tokens from width {} to {}, but no size may be zero",
           shape.tokens, layer.inputs, layer.outputs);
  }
  if (shape.precision() != Precision::k16Bit && !takes_quantized(execution)) {
    refuse(kOperation,
           "the weights are quantised, but only the Hopper kernel multiplies them as they are; "
           "this route dequantises them, so tune 16-bit weights of their shape");
  }
  if (execution.device.is_cpu()) {
    refuse(kOperation, "the device is the CPU, but only calls on a GPU can be tuned");
  }
  require_own_kernel(kOperation, execution);
  if constexpr (TILEPIPE_HAS_CUDA) {
    if (gpu::is_capturing(execution.device.gpu, execution.stream)) {
      refuse(kOperation, "the stream is being captured, but tuning must wait for the GPU");
    }
  }
}

/// The winner also serves calls that leave the kernel open, so their untuned choice always races.
Candidates candidates_for(const ChainShape& shape, const gpu::Properties& card, Kernel asked) {
  const Kernel kernel = gpu::wanted_kernel(asked);
  Candidates candidates{.cublaslt = shape.precision() == Precision::k16Bit &&
                                    (kernel == Kernel::kAuto || kernel == Kernel::kCublasLt),
                        .layer_count = shape.layer_count,
                        .kernel = gpu::own_kernel(card, kernel),
                        .starts_from_cublaslt = !card.is_hopper()};
  if (candidates.kernel == Kernel::kHopper) {
    const int count = kernel == Kernel::kCublasLt ? 1 : kPlanCandidates;
    candidates.plans = candidate_plans(shape, machine_for(card.name, card.sms), count);
  } else if (kernel != Kernel::kCublasLt) {
    candidates.plans = portable_candidates(shape, card.sms, kPlanCandidates);
  }
  return candidates;
}

/// Weights of one precision share their plans, whatever their recipes and formats.
std::optional<Quantization> quantization_of(const Chain& chain) {
  const std::optional<WeightScales>& scales = chain.layer_storage.front().scales;
  if (!scales) return std::nullopt;
  return Quantization{scales->scales.recipe, scales->scales.format};
}

[[noreturn]] void refuse_mixed() {
  refuse(kOperation,
         "the weights differ in precision or must be dequantised, but only a block that runs as "
         "one launch can be tuned");
}

BlockSpec spec_of(const Chain& chain) {
  if (!is_one_part(chain, /*takes_quantized=*/true)) refuse_mixed();
  const Layer& first = chain.layers().front();
  return {.dtype = chain.dtype,
          .shape = shape_of(chain),
          .biased = first.bias || chain.layers().back().bias,
          .residual = chain.residual.has_value(),
          .merged_gate =
              first.gate && !first.scales &&
              (merge_rows(*first.gate, first.weight) || merge_rows(first.weight, *first.gate)),
          .quantization = quantization_of(chain)};
}

using Clock = std::chrono::steady_clock;

template <typename AnyTestbed>
Recording checked(AnyTestbed& testbed, Recording recording) {
  if (const double error = testbed.error_of(recording); !(error < testbed.error_limit())) {
    throw DeviceError(fmt::format("its relative error is {:.1e}, but must be under {:.1e}", error,
                                  testbed.error_limit()));
  }
  return recording;
}

TuneReport save_winner(const Outcome& outcome, const gpu::Properties& card, Kernel kernel,
                       DType dtype, const ExpertShape& shape, Clock::time_point start) {
  const TuningCache::Saved saved = process_cache().save(card, dtype, shape, outcome.winner, kernel);
  const std::chrono::duration<double> elapsed = Clock::now() - start;
  return {.backend = std::string(backend_of(outcome.winner, kernel)),
          .choice = describe(outcome.winner, shape.chain.layer_count),
          .tuned_us = outcome.winner_us,
          .untuned_us = outcome.untuned_us,
          .hopper_us = kernel == Kernel::kHopper ? outcome.plan_us : std::nullopt,
          .portable_us = kernel == Kernel::kPortable ? outcome.plan_us : std::nullopt,
          .cublaslt_us = outcome.cublaslt_us,
          .candidates = outcome.tried,
          .rejected = outcome.rejected,
          .elapsed_s = elapsed.count(),
          .cache_file = saved.file.string(),
          .cache_error = saved.error};
}

void refuse_unless_tunable(const ExpertShape& shape, const Execution& execution, double budget_s) {
  if (shape.experts == 0 || shape.top_k == 0) {
    refuse(kOperation, "there are {} experts and top_k is {}, but neither may be zero",
           shape.experts, shape.top_k);
  }
  if (execution.options.kernel == Kernel::kCublasLt) {
    refuse(kOperation, "kernel is 'cublaslt', but experts run only on tilepipe's own kernel");
  }
  refuse_unless_tunable(shape.chain, execution, budget_s);
}

}  // namespace

TuneReport tune(const BlockSpec& spec, const Execution& execution, double budget_s) {
  const ChainShape& shape = spec.shape;
  refuse_unless_tunable(shape, execution, budget_s);
  const auto start = Clock::now();
  const gpu::Properties& card = gpu::properties(execution.device.gpu);
  RandomBlock block(execution.device, spec);
  const Timer timer(execution.device);
  Testbed testbed(block, timer, shape.tokens);

  const auto prepare = [&](const Tuned& candidate) {
    return checked(testbed, testbed.record(execution.options, candidate));
  };
  const Candidates candidates = candidates_for(shape, card, execution.options.kernel);
  return save_winner(find_winner(candidates, prepare, budget_s), card, candidates.kernel,
                     spec.dtype, {shape}, start);
}

TuneReport tune(const ExpertSpec& spec, const Execution& execution, double budget_s) {
  refuse_unless_tunable(spec.shape, execution, budget_s);
  const auto start = Clock::now();
  const gpu::Properties& card = gpu::properties(execution.device.gpu);
  ExpertTestbed testbed(random_experts(execution.device, spec));
  const ExpertShape& shape = testbed.shape();
  if (testbed.dequantizes()) refuse_mixed();

  const auto prepare = [&](const Tuned& candidate) {
    return checked(testbed, testbed.record(execution.options, std::get<Plan>(candidate)));
  };
  Candidates candidates{candidate_plans(shape, card.sms), false, shape.chain.layer_count,
                        gpu::own_kernel(card, execution.options.kernel)};
  if (candidates.kernel == Kernel::kPortable) candidates.plans = made_portable(candidates.plans);
  return save_winner(find_winner(candidates, prepare, budget_s), card, candidates.kernel,
                     spec.dtype, shape, start);
}

TuneReport tune(const MoeArguments& arguments, const Execution& execution, double budget_s) {
  const Experts experts = make_experts(arguments);
  refuse_unless_tunable(shape_of(experts), execution, budget_s);
  const bool biased = arguments.gate_up_bias || arguments.down_bias;
  const ExpertShape shape = planned_shape(experts);
  const bool has_scales = arguments.gate_up_scales || arguments.down_scales;
  if (has_scales && shape.chain.precision() == Precision::k16Bit) refuse_mixed();
  return tune(ExpertSpec{arguments.dtype, shape, biased, quantization_of(experts.chain)}, execution,
              budget_s);
}

TuneReport tune(const MlpArguments& arguments, const Execution& execution, double budget_s) {
  return tune(spec_of(make_chain(arguments)), execution, budget_s);
}

TuneReport tune(const ChainArguments& arguments, const Execution& execution, double budget_s) {
  return tune(spec_of(make_chain(arguments)), execution, budget_s);
}

}  // namespace tilepipe
