// What tilepipe._testing needs: forced plans, probes and a look at routes and steps.

#include <nlohmann/json.hpp>

#include "backend/gpus.hpp"
#include "bindings.hpp"
#include "block.hpp"
#include "call.hpp"
#include "plan/plan_json.hpp"
#include "plan/planner.hpp"

namespace tilepipe::python {
namespace {

using namespace nb::literals;

Plan parse_plan(nb::handle plan) {
  const std::string text = text_of(nb::module_::import_("json").attr("dumps")(plan));
  try {
    return nlohmann::json::parse(text).get<Plan>();
  } catch (const nlohmann::json::exception& error) {
    throw InvalidArgument(std::string("the plan is malformed: ") + error.what());
  }
}

/// As tests see it: the dicts and lists of its JSON.
nb::object to_python(const Plan& plan) {
  return nb::module_::import_("json").attr("loads")(nlohmann::json(plan).dump());
}

nb::list list_of(const std::vector<Plan>& plans) {
  nb::list all;
  for (const Plan& plan : plans) all.append(to_python(plan));
  return all;
}

/// `records` holds zeroed int64, `record_words` for each ticket and cluster rank. Its size is
/// trusted.
void make_overrides(Overrides* made, nb::handle records, nb::handle plan,
                    std::optional<int> workers, std::optional<std::uint32_t> epoch,
                    int dropped_ticket, int delayed_stage, int delay_ns, bool skip_waits) {
  Overrides overrides{.workers = workers, .epoch = epoch};
  if (!plan.is_none()) overrides.plan = parse_plan(plan);
  if (!records.is_none() || dropped_ticket >= 0 || delayed_stage >= 0 || skip_waits) {
    overrides.probe = {
        .records = records.is_none() ? nullptr : static_cast<TaskRecord*>(data_of(records)),
        .dropped_ticket = dropped_ticket,
        .delayed_stage = delayed_stage,
        .delay_ns = delay_ns,
        .skip_waits = skip_waits};
  }
  new (made) Overrides(overrides);
}

nb::object run_overridden(Call& call, const Overrides& overrides, nb::handle workspace) {
  if (workspace.is_none()) return call.run(overrides);
  return call.run(overrides,
                  Workspace{data_of(workspace), nb::cast<std::size_t>(workspace.attr("nbytes"))});
}

nb::tuple describe_route(const Call& call) {
  const Route route = route_of(call.work(), call.execution());
  return nb::make_tuple(route.backend, route.plan ? to_python(*route.plan) : nb::none(),
                        route.tuned);
}

nb::list candidates(std::int64_t tokens, std::int64_t hidden, std::int64_t intermediate,
                    std::string_view activation, bool gated, int count, std::string_view main_loop,
                    bool batch_invariant) {
  const gpu::Properties gpu =
      gpu::count() > 0 ? gpu::properties(0) : gpu::Properties{.name = "H100", .sms = 132};
  const ChainShape shape = with_main_loop(
      mlp_shape(tokens, hidden, intermediate, parse_activation(activation), gated),
      kMainLoops.at(std::ranges::find(kNamesOf<MainLoop>, main_loop) - kNamesOf<MainLoop>.begin()));
  return list_of(ranked_plans(shape, {kHopperSpec, machine_for(gpu.name), gpu.sms}, count,
                              {.batch_invariant = batch_invariant}));
}

nb::list expert_plans(const Call& call) {
  const ExpertShape shape = route_of(call.work(), call.execution()).shape;
  return list_of(ranked_plans(shape, plan_target(call.execution()), /*count=*/24));
}

const char* name_of(Step::Kind kind) {
  switch (kind) {
    case Step::Kind::kFused: return "fused";
    case Step::Kind::kLibrary: return "library";
    case Step::Kind::kSummed: return "summed";
    case Step::Kind::kSum: return "sum";
    case Step::Kind::kCopy: return "copy";
    case Step::Kind::kAllReduce: break;
  }
  return "all_reduce";
}

/// `layers` holds each product's inputs and outputs, and whether it has a gate. `plan` is what a
/// fused step of this process runs unless another is forced. plan/parallel_plan.hpp has the rest.
nb::dict describe_step(const Block& block, const ParallelPlan& plan, const Step& step,
                       std::int64_t call_tokens) {
  const std::int64_t tokens = tokens_of(plan, step, call_tokens).size();
  const ChainShape shape = step.products.empty() ? ChainShape{} : shape_of(plan, step, call_tokens);
  nb::list layers;
  for (const LayerShape& layer : shape.layers()) {
    layers.append(nb::make_tuple(layer.inputs, layer.outputs, layer.gated));
  }
  nb::dict fields;
  fields["kind"] = name_of(step.kind);
  fields["device"] = step.device;
  fields["tokens"] = tokens;
  fields["after"] = step.after;
  fields["beside"] = step.beside;
  fields["layers"] = layers;

  const bool is_local = block.rank.value_or(step.device) == step.device;
  const bool has_plan = step.kind == Step::Kind::kFused && is_local && tokens > 0;
  fields["plan"] = has_plan ? to_python(linked_plan(shape, execution_of(block.native, step.device)))
                            : nb::none();
  return fields;
}

nb::list steps_of(const Block& block, std::int64_t tokens) {
  const ParallelPlan& plan = plan_of(block.native, tokens);
  nb::list steps;
  for (const Step& step : plan.steps) steps.append(describe_step(block, plan, step, tokens));
  return steps;
}

}  // namespace

void bind_testing(nb::module_& module) {
  module.attr("record_words") = sizeof(TaskRecord) / sizeof(std::uint64_t);
  nb::class_<Overrides>(module, "Overrides")
      .def("__init__", make_overrides, "records"_a = nb::none(), "plan"_a = nb::none(),
           "workers"_a = nb::none(), "epoch"_a = nb::none(), "dropped_ticket"_a = -1,
           "delayed_stage"_a = -1, "delay_ns"_a = 0, "skip_waits"_a = false,
           nb::keep_alive<1, 2>());
  module.def("run", run_overridden, "call"_a, "overrides"_a, "workspace"_a.none());
  module.def("route", describe_route);
  module.def("expert_plans", expert_plans);
  module.def("candidate_plans", candidates, "tokens"_a, "hidden"_a, "intermediate"_a,
             "activation"_a, "gated"_a, "count"_a, "main_loop"_a = "16bit",
             "batch_invariant"_a = false,
             "The plans worth measuring on GPU 0, or else on an H100. The default comes first.");
  module.def("gpu_count", gpu::count, "The GPUs that this build can use.");

  nb::class_<BuildOverrides>(module, "BuildOverrides")
      .def(nb::init<bool, bool, bool, int>(), "separate_memories"_a = false, "needs_nccl"_a = false,
           "favours_consumers"_a = false, "corrupted_tests"_a = 0);
  nb::class_<ParallelOverrides>(module, "ParallelOverrides")
      .def(nb::init<std::optional<int>, std::map<int, Overrides>, int, int, int, bool, bool,
                    std::optional<std::uint32_t>>(),
           "micro_batches"_a = nb::none(), "steps"_a = nb::dict(), "slowed_device"_a = -1,
           "delay_ns"_a = 0, "omitted_device"_a = -1, "consumers_first"_a = false,
           "poisons"_a = false, "epoch"_a = nb::none());
  module.def(
      "make_stream",
      [](const Partition& partition) {
        static auto* const kept = new std::vector<std::shared_ptr<CUstream_st>>;
        return reinterpret_cast<std::uintptr_t>(kept->emplace_back(partition.make_stream()).get());
      },
      "A stream of the partition, for torch.cuda.ExternalStream. It is never destroyed.");
  module.def("run_block", &BlockCall::run);
  module.def("steps_of", steps_of);
}

}  // namespace tilepipe::python
