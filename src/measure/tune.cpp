#include "measure/tune.hpp"

#include <cmath>
#include <limits>

#include "backend/backend.hpp"
#include "backend/cuda/graph_timer.hpp"
#include "backend/cuda/streams.hpp"
#include "core/refuse.hpp"
#include "core/slice.hpp"
#include "program/chain_parts.hpp"
#include "program/prepared_call.hpp"
#include "runtime/misses.hpp"

namespace tilepipe {
namespace {

constexpr std::string_view kOperation = "tune";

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
  if (options.batch_invariant)
    refuse(kOperation, "batch_invariant is set, but such calls take no tuned choice");
  for (const LayerShape& layer : shape.layers()) {
    if (shape.tokens > 0 && layer.inputs > 0 && layer.outputs > 0) continue;
    refuse(kOperation, "a layer takes {} tokens from width {} to {}, but no size may be zero",
           shape.tokens, layer.inputs, layer.outputs);
  }
  if (traits(shape.main_loop()).is_quantized() && !takes_quantized(execution)) {
    refuse(kOperation,
           "the weights are quantised, but only the Hopper kernel multiplies them as they are; "
           "this route dequantises them, so tune 16-bit weights of their shape");
  }
  if (execution.device.is_cpu()) {
    refuse(kOperation, "the device is the CPU, but only calls on a GPU can be tuned");
  }
  require_usable(kOperation, execution.device, execution.options.kernel);
  if (gpu::is_capturing(execution.device.gpu, execution.stream)) {
    refuse(kOperation, "the stream is being captured, but tuning must wait for the GPU");
  }
}

/// Weights of one precision share their plans, whatever their recipes and formats.
std::optional<Quantization> quantization_of(const Chain& chain) {
  const std::optional<WeightScales>& scales = chain.layer_storage.front().scales;
  if (!scales) return std::nullopt;
  return Quantization{scales->scales.recipe, scales->scales.format};
}

[[noreturn]] void refuse_mixed() {
  refuse(kOperation,
         "the weights differ in precision or must be dequantised, but a tuning needs them all "
         "in one precision, as they are stored");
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

bool takes_decode_kernel(const BlockSpec& spec, const Execution& execution) {
  return offers_decode(execution) && fits_decode(span_shape(spec));
}

/// A layer that runs as a chain for each branch. The report is the block's.
TuneReport tune_branches(BlockSpec block, const std::vector<LayerShape>& projections,
                         const Execution& execution, double budget_s) {
  const double share_s = budget_s / static_cast<double>(projections.size() + 1);
  block.span.reset();
  TuneReport report = tune(block, execution, share_s);
  for (const LayerShape& projection : projections) {
    const BlockSpec spec{.dtype = block.dtype, .shape = {block.shape.tokens, 1, {projection}}};
    report.elapsed_s += tune(quantized(spec, block.quantization), execution, share_s).elapsed_s;
  }
  return report;
}

}  // namespace

Candidate fastest_cublaslt(Harness& harness, const Options& options, int layer_count) {
  Search search([&](const Tuned& choice) { return harness.record_choice(options, choice).replay; },
                layer_count);
  // A budget would drop algorithms in just the largest problems, and so flatter tilepipe there.
  const auto best = search.fastest_cublaslt(std::nullopt, std::numeric_limits<double>::infinity());
  if (!best) throw DeviceError("the baseline cannot run: " + search.rejected().front());
  Candidate baseline = harness.record_choice(options, best->tuned);
  baseline.description.route = {backend_of(best->tuned)};
  baseline.description.choice = describe(best->tuned, layer_count);
  return baseline;
}

TuneReport tune(const BlockSpec& spec, const Execution& execution, double budget_s) {
  if (spec.experts > 0) {
    refuse_unless_tunable(ExpertShape{spec.shape, spec.experts, spec.top_k}, execution, budget_s);
  } else {
    refuse_unless_tunable(spec.shape, execution, budget_s);
  }
  if (spec.span && !takes_decode_kernel(spec, execution)) {
    const std::int64_t hidden = spec.shape.layers().front().inputs;
    return tune_branches(spec, {{spec.span->attended, hidden}, {hidden, spec.span->projected}},
                         execution, budget_s);
  }
  // Otherwise a candidate would be blamed for an earlier call's miss, and nobody would hear of it.
  gpu::synchronize(execution.device.gpu);
  throw_if_missed();
  const Stopwatch watch;
  Harness harness(random_operation(execution.device, spec));
  const Route route = harness.operation().route(execution);
  if (spec.experts > 0 && route.dequantizes) refuse_mixed();
  if (route.backend == kGemvName) {  // It has no plans.
    const double time_us = measure({harness.record(execution.options)}).front().latency_us;
    return {.backend = std::string(kGemvName),
            .choice = "",
            .tuned_us = time_us,
            .untuned_us = time_us,
            .candidates = 1,
            .elapsed_s = watch.elapsed_s()};
  }

  const auto prepare = [&](const Tuned& choice) {
    const Candidate candidate = harness.record_choice(execution.options, choice);
    candidate.verify().require_passed();
    return candidate.replay;
  };
  const SearchSpace space = harness.operation().search_space(execution);
  const Outcome outcome = find_winner(space, prepare, budget_s);
  const TuningCache::Saved saved =
      process_cache().save(gpu::properties(execution.device.gpu), spec.dtype, space.cache_key,
                           outcome.winner, space.kernel);
  return {.backend = std::string(backend_of(outcome.winner, space.kernel)),
          .choice = describe(outcome.winner, space.layer_count),
          .tuned_us = outcome.winner_us,
          .untuned_us = outcome.untuned_us,
          .hopper_us = space.kernel != Kernel::kPortable ? outcome.plan_us : std::nullopt,
          .portable_us = space.kernel == Kernel::kPortable ? outcome.plan_us : std::nullopt,
          .cublaslt_us = outcome.cublaslt_us,
          .candidates = outcome.tried,
          .rejected = outcome.rejected,
          .elapsed_s = watch.elapsed_s(),
          .cache_file = saved.file.string(),
          .cache_error = saved.error};
}

TuneReport tune(const MoeArguments& arguments, const Execution& execution, double budget_s) {
  const Experts experts = make_experts(arguments);
  refuse_unless_tunable(shape_of(experts), execution, budget_s);
  const ExpertShape shape = route_of(experts, {.options = {.kernel = Kernel::kHopper}}).shape;
  const bool has_scales = arguments.gate_up_scales || arguments.down_scales;
  const auto layers = experts.chain.layers();
  if (has_scales && layers[0].main_loop() != layers[1].main_loop()) refuse_mixed();
  if (has_scales && !traits(shape.chain.main_loop()).is_quantized()) refuse_mixed();
  const BlockSpec spec{.dtype = arguments.dtype,
                       .shape = shape.chain,
                       // Only this bias bears on the choice of a kernel.
                       .biased = arguments.down_bias.has_value(),
                       .quantization = quantization_of(experts.chain),
                       .experts = shape.experts,
                       .top_k = shape.top_k};
  return tune(spec, execution, budget_s);
}

TuneReport tune(const MlpArguments& arguments, const Execution& execution, double budget_s) {
  return tune(spec_of(make_chain(arguments)), execution, budget_s);
}

TuneReport tune(const LayerArguments& arguments, const Execution& execution, double budget_s) {
  const LayerCall call = make_layer(arguments);
  if (call.routed) refuse(kOperation, "the block has experts, but those are tuned as moe");
  const Chain products = products_of(call);
  if (!is_one_part(products, /*takes_quantized=*/true)) refuse_mixed();
  refuse_unless_tunable(shape_of(products), execution, budget_s);
  BlockSpec spec = spec_of({products.operation,
                            call.dtype,
                            call.x,
                            {call.block->front(), call.block->back()},
                            2,
                            call.out});
  if (offers_decode(execution) && fits_decode(planned_shape(call))) {
    spec.span = {call.out_proj ? call.x.columns : 0, 0};
    for (const Layer& next : call.next_proj) spec.span->projected += next.weight.rows;
    return tune(spec, execution, budget_s);
  }
  std::vector<LayerShape> projections;
  const auto add = [&](const Layer& each) {
    projections.push_back({each.inputs(), each.weight.rows, false, is_read_transposed(each)});
  };
  if (call.out_proj) add(*call.out_proj);
  std::ranges::for_each(call.next_proj, add);
  return tune_branches(spec, projections, execution, budget_s);
}

TuneReport tune(const ChainArguments& arguments, const Execution& execution, double budget_s) {
  return tune(spec_of(make_chain(arguments)), execution, budget_s);
}

}  // namespace tilepipe
