#include "measure/operation.hpp"

#include <algorithm>
#include <memory>
#include <set>
#include <utility>

#include "backend/backend.hpp"
#include "plan/cost_model.hpp"
#include "plan/ragged_schedule.hpp"
#include "program/prepared_call.hpp"

namespace tilepipe {
namespace {

constexpr int kPlanCandidates = 96;

/// The harness reaches the library here alone. There is one call for each weight set.
template <typename Call>
Operation operation_of(const Operands& operands, const std::vector<Call>& calls) {
  Operation operation{operands, static_cast<int>(calls.size())};
  operation.run = [calls](const Execution& execution, int set, const Overrides& overrides) {
    run(calls[set], execution, overrides);
  };
  operation.workspace_size = [call = calls.back()](const Execution& execution) {
    return std::max(workspace_size(call, execution),
                    workspace_size(call, {.device = execution.device}));
  };
  operation.route = [call = calls.back()](const Execution& execution) {
    return route_of(call, execution);
  };
  return operation;
}

/// A chain or a layer.
template <typename Call>
Operation dense_operation(const Operands& operands, const std::vector<Call>& calls,
                          const ChainShape& shape) {
  Operation operation = operation_of(operands, calls);
  operation.flops = flops(shape);
  operation.bytes = fewest_bytes(shape);
  operation.main_loop = shape.main_loop();
  if (shape.tokens == 0) return operation;
  operation.trace_layout = [call = calls.back()](const Execution& execution, const Plan& /*plan*/) {
    return layout_of(PreparedCall(call, execution, {.probe = Probe{}}).program());
  };
  return operation;
}

SearchSpace decode_search_space(const ChainShape& shape, const Execution& execution) {
  return {.plans = ranked_decode_plans(shape, plan_target(execution).machine,
                                       decode_residency(execution), kPlanCandidates),
          .cublaslt = false,
          .layer_count = shape.layer_count,
          .kernel = Kernel::kDecode,
          .cache_key = {shape}};
}

/// The winner also serves calls that leave the kernel open, so their untuned choice is always
/// timed. With few tokens that holds only for the searches that include the decode kernel.
SearchSpace chain_search_space(DType dtype, const ChainShape& shape, const Execution& execution) {
  const gpu::Properties& card = gpu::properties(execution.device.gpu);
  const Kernel kernel = wanted_kernel(execution.options.kernel);
  const Kernel own = backend_of(card, kernel).kernel;
  const int count = kernel != Kernel::kCublasLt ? kPlanCandidates : own == Kernel::kHopper ? 1 : 0;
  const PlanTarget target{kernel_spec(own), machine_for(card.name), card.sms};
  const bool expects_cublaslt =
      kernel == Kernel::kAuto &&
      prefers_cublaslt(target.machine, dtype, shape, choose_timed_plan(shape, target).time_us);
  SearchSpace space{.plans = ranked_plans(shape, target, count),
                    .cublaslt = !traits(shape.main_loop()).is_quantized() &&
                                (kernel == Kernel::kAuto || kernel == Kernel::kCublasLt),
                    .layer_count = shape.layer_count,
                    .kernel = own,
                    .starts_from_cublaslt = !card.is_hopper() || expects_cublaslt,
                    .cache_key = {shape}};
  if (!decodes_chain(execution, dtype, shape)) return space;
  SearchSpace decode = decode_search_space(shape, execution);
  // A winner must not make a call round its activations.
  if (kernel == Kernel::kAuto && !traits(shape.main_loop()).quantizes_activations()) {
    decode.plans.insert(decode.plans.end(), space.plans.begin(), space.plans.end());
    decode.cublaslt = space.cublaslt;
  }
  return decode;
}

Operation layer_operation(Device device, const BlockSpec& spec) {
  const LayerData data = random_layers(device, spec);
  const ChainShape shape = span_shape(spec);
  Operation operation = dense_operation(data.operands, data.calls, shape);
  for (const std::size_t output : {1, 0})
    operation.references.emplace_back(device, data.calls.back(), output);
  operation.search_space = std::bind_front(decode_search_space, shape);
  return operation;
}

/// Sorting again on the host gives the table of tiles that the device makes.
TraceLayout experts_layout(const ExpertShape& shape, const Choices& choices, const Plan& plan,
                           bool pipelined) {
  int row_tiles = 0;
  const auto groups = std::make_shared<std::vector<RasterBand>>(most_row_tiles(shape));
  std::vector<int> token_of_row(most_sorted_rows(shape));
  std::vector<SlotPlace> places(shape.slots());
  TraceLayout layout;
  const int stages = pipelined ? kExpertStages : 1;
  for (int first = 0; first < kExpertStages; first += stages) {
    auto [schedule, experts] = make_schedule(shape, plan, first, stages);
    experts.routing = {&row_tiles, groups->data(), token_of_row.data(), places.data(), nullptr};
    if (first == 0) route(choices, experts);
    experts.routing = {nullptr, groups->data(), nullptr, nullptr,
                       nullptr};                    // All that task() reads.
    RecordedLaunch& launch = layout.add(schedule);  // Its count of tickets is a bound.
    launch.ticket_count = ticket_count(schedule, experts, row_tiles);
    launch.task_of = [bound = schedule, tiles = experts, groups, row_tiles](int ticket, int rank) {
      return task(bound, tiles, row_tiles, ticket, rank);
    };
  }
  return layout;
}

}  // namespace

Operation chain_operation(const Operands& operands, const std::vector<Chain>& chains) {
  Operation operation = dense_operation(operands, chains, shape_of(chains.back()));
  operation.references.emplace_back(operands.device, chains.back());
  return operation;
}

Operation chain_operation(const RandomBlock& block, std::int64_t tokens) {
  std::vector<Chain> chains(block.weight_sets(tokens));
  for (int set = 0; set < std::ssize(chains); ++set) chains[set] = block.chain(set, tokens);
  Operation operation = chain_operation(block.operands(), chains);
  if (block.device().is_cpu() || traits(operation.main_loop).is_quantized()) return operation;
  // A random block needs no staging.
  operation.run_cublaslt = [chains](const Execution& execution, int set,
                                    const gpu::CublasLtChoice& choice) {
    gpu::run_cublaslt(chains[set], execution, choice);
  };
  operation.workspace_size = [own = operation.workspace_size,
                              chain = chains.back()](const Execution& execution) {
    return std::max(own(execution), gpu::cublaslt_workspace_size(chain));
  };
  return operation;
}

Operation experts_operation(ExpertData data) {
  const HostRouting& routing = data.routing;
  MoeArguments& arguments = data.arguments;
  const auto upload = [&](const auto& values) {
    return ConstMatrix{data.operands.upload(values), routing.tokens, routing.top_k};
  };
  arguments.expert_weights = upload(routing.weights);
  arguments.has_fp32_weights = true;
  arguments.out =
      data.operands.allocate_output(routing.tokens, arguments.down.rows, arguments.down.rows);
  const auto count = static_cast<int>(arguments.down.count);
  std::vector<Experts> rotations;
  for (int turn = 1; turn <= data.rotations; ++turn) {  // The last has the routing as it is.
    std::vector<std::int32_t> ids = routing.ids;
    for (std::int32_t& id : ids) id = (id + turn * count / data.rotations) % count;
    arguments.expert_ids = upload(ids);
    rotations.push_back(make_experts(arguments));
  }

  const Experts& experts = rotations.back();
  Operation operation = operation_of(data.operands, rotations);
  operation.references.emplace_back(data.operands.device, experts, routing.choices());
  ChainShape one = shape_of(experts).chain;
  operation.used_experts =
      static_cast<int>(std::set(routing.ids.begin(), routing.ids.end()).size());
  operation.flops = routing.top_k * flops(one);
  operation.bytes = fewest_bytes(one);
  one.tokens = 0;
  operation.bytes += (operation.used_experts - 1) * fewest_bytes(one);
  operation.main_loop = one.main_loop();
  if (routing.tokens == 0) return operation;
  operation.trace_layout = [experts, routing](const Execution& execution, const Plan& plan) {
    if (plan.is_decode) {
      return layout_of(PreparedCall(experts, execution, {.probe = Probe{}}).program(),
                       find_active(routing.choices(), experts.count));
    }
    return experts_layout(route_of(experts, execution).shape, routing.choices(), plan,
                          execution.options.pipelined);
  };
  operation.has_varying_tasks = true;
  operation.search_space = [experts](const Execution& execution) {
    const Route route = route_of(experts, execution);
    const ExpertShape& shape = route.shape;
    if (route.plan && route.plan->is_decode) {
      SearchSpace space = decode_search_space(decode_shape_of(shape), execution);
      space.cache_key = shape;
      return space;
    }
    return SearchSpace{.plans = ranked_plans(shape, plan_target(execution), kPlanCandidates),
                       .cublaslt = false,
                       .layer_count = shape.chain.layer_count,
                       .kernel = backend_of(execution).kernel,
                       .cache_key = shape};
  };
  return operation;
}

Operation random_operation(Device device, const BlockSpec& spec) {
  if (spec.experts > 0) return experts_operation(random_experts(device, spec));
  if (spec.span) return layer_operation(device, spec);
  Operation operation = chain_operation(RandomBlock(device, spec), spec.shape.tokens);
  operation.search_space = std::bind_front(chain_search_space, spec.dtype, spec.shape);
  return operation;
}

Operation random_groups(Device device, DType dtype, const std::vector<ChainShape>& shapes) {
  Operands operands{device, dtype};
  std::int64_t elements = 0;
  for (const ChainShape& shape : shapes) elements += shape.tokens * shape.layers()[0].outputs;
  auto* next = static_cast<std::uint16_t*>(operands.allocate_output(1, elements, elements).data);
  std::vector<ConstMatrix> inputs;
  std::vector<ConstMatrix> weights;
  std::vector<Matrix> outs;
  for (const ChainShape& shape : shapes) {
    const LayerShape& layer = shape.layers()[0];
    inputs.push_back(operands.random(shape.tokens, layer.inputs));
    weights.push_back(operands.random_weights(layer, 1, layer.outputs).first());
    outs.push_back({next, shape.tokens, layer.outputs});
    next += shape.tokens * layer.outputs;
  }
  const std::vector<Chain> groups = make_groups({dtype, inputs, weights, outs});
  Operation operation = operation_of<std::vector<Chain>>(operands, {groups});
  for (const Chain& group : groups) {
    operation.references.emplace_back(device, group);
    operation.flops += flops(shape_of(group));
    operation.bytes += fewest_bytes(shape_of(group));
  }
  operation.trace_layout = [shapes](const Execution& /*execution*/, const Plan& plan) {
    TraceLayout layout;
    layout.add(make_schedule(shapes, plan).first);
    return layout;
  };
  return operation;
}

}  // namespace tilepipe
