// `tilepipe simulate`: each strategy's latency on a described machine, with no GPU.
#include <fmt/format.h>

#include <algorithm>
#include <memory>

#include "flag_checks.hpp"
#include "problem.hpp"
#include "progress.hpp"
#include "report.hpp"
#include "sim/comparison.hpp"
#include "table.hpp"
#include "tilepipe/errors.hpp"
#include "verbs.hpp"

namespace tilepipe::cli {
namespace {

struct SimulateFlags {
  ProblemFlags problem;
  JsonReport report;
  std::string machine = "h100-nvswitch";
  std::optional<int> gpus;
  std::optional<int> partitions;
  std::string tensors = "usual";
  std::optional<std::string> power;
  int layers = 2;
  std::string strategy = "auto";
  std::optional<std::string> trace;
};

struct Simulated {
  double one_gpu_us = 0;
  double one_gpu_library_us = 0;
  std::vector<sim::Prediction> predictions = {};

  [[nodiscard]] const sim::Prediction& best() const {
    return *std::ranges::min_element(
        predictions, {}, [](const sim::Prediction& each) { return each.times.latency_us; });
  }
};

std::string machine_names() {
  return fmt::format("{}", fmt::join(shipped_machine_names(), ", "));
}

/// The block's two layers, repeated. All but the last are activated.
ChainShape simulated_chain(const checkpoint::BlockShape& block, std::int64_t tokens, int layers) {
  if (block.gated && layers != 2) {
    throw InvalidArgument(fmt::format("--layers is {}, but a gated block has 2", layers));
  }
  ChainShape shape =
      mlp_shape(tokens, block.hidden, block.intermediate, block.activation, block.gated);
  shape.layer_count = layers;
  for (int index = 0; index < layers; ++index) {
    LayerShape& layer = shape.layer_storage[index];
    layer = shape.layer_storage[index % 2];
    layer.activation = index + 1 < layers ? block.activation : Activation::kIdentity;
  }
  return shape;
}

sim::Scenario scenario_of(const SimulateFlags& flags, const Problem& problem) {
  const Machine machine = load_machine(flags.machine, "--machine");
  const int in_one_node = machine.links ? std::min(machine.links->gpus, kMaxDevices) : 1;
  // Each as it is measured: partitions by `tilepipe bench`, and nodes in the published work.
  const bool is_sustained =
      flags.power ? *flags.power == "sustained" : flags.partitions.has_value();
  return {
      {machine,
       {flags.partitions.value_or(flags.gpus.value_or(in_one_node)), flags.partitions.has_value()},
       is_sustained ? sim::Power::kSustained : sim::Power::kBurst},
      simulated_chain(problem.models.front().block, problem.tokens.front(), flags.layers),
      flags.tensors == "first"   ? sim::Tensors::kFirst
      : flags.tensors == "every" ? sim::Tensors::kEvery
                                 : sim::Tensors::kUsual};
}

std::string_view simulated_noun(const sim::Devices& devices) {
  return devices.are_partitions ? "partition" : "GPU";
}

void print_scenario(const sim::Scenario& scenario, const Model& model) {
  const sim::Devices& devices = scenario.conditions.devices;
  const int layers = scenario.shape.layer_count;
  Table table;
  table.add_row({"model", model.name});
  table.add_row(
      {"block", fmt::format("{}, {} tokens{}", describe(model.block), scenario.shape.tokens,
                            layers == 2 ? "" : fmt::format(", as a chain of {}", layers))});
  table.add_row({"machine", fmt::format("{}, {} x {} of {} SMs", scenario.conditions.machine.name,
                                        devices.count, simulated_noun(devices),
                                        sim::sms_of_each(scenario.conditions.machine, devices))});
  table.add_row({"power", scenario.conditions.power == sim::Power::kBurst
                              ? "burst: one call on rested GPUs"
                              : "sustained: calls follow one another"});
  table.print();
}

void print_simulated(const Simulated& simulated) {
  Table table({"strategy", "simulated us", "over one GPU", "micro-batches", "x and y on"});
  const auto add_row = [&](std::string_view what, double latency_us, int micro_batches,
                           bool is_group) {
    table.add_row({std::string(what), fmt::format("{:.1f}", latency_us),
                   fmt::format("{:.2f}x", simulated.one_gpu_us / latency_us),
                   std::to_string(micro_batches), is_group ? "every GPU" : "the first GPU"});
  };
  add_row("one GPU", simulated.one_gpu_us, 1, false);
  add_row("one GPU, cuBLASLt", simulated.one_gpu_library_us, 1, false);
  for (const sim::Prediction& each : simulated.predictions) {
    add_row(name(each.strategy), each.times.latency_us, each.micro_batches, each.is_group);
  }
  fmt::print("\n");
  table.print();
  if (simulated.predictions.size() == 1) return;
  const bool loses = simulated.best().times.latency_us > simulated.one_gpu_us;
  fmt::print("\nThe best strategy in this simulation is {}{}.\n", name(simulated.best().strategy),
             loses ? ", but one whole GPU is faster" : "");
}

nlohmann::ordered_json simulated_fields(const sim::Scenario& scenario, const Model& model,
                                        const Simulated& simulated) {
  const sim::Devices& devices = scenario.conditions.devices;
  nlohmann::ordered_json fields = {{"simulated", true}};
  fields.update(to_json(model));
  fields.update({{"tokens", scenario.shape.tokens},
                 {"layers", scenario.shape.layer_count},
                 {"machine", scenario.conditions.machine.name},
                 {"gpus", devices.are_partitions ? 1 : devices.count},
                 {"partitions", nullptr},
                 {"power", scenario.conditions.power == sim::Power::kBurst ? "burst" : "sustained"},
                 {"best", name(simulated.best().strategy)}});
  if (devices.are_partitions) fields["partitions"] = devices.count;
  fields["one_gpu"] = {{"latency_us", simulated.one_gpu_us},
                       {"cublaslt_us", simulated.one_gpu_library_us}};
  for (const sim::Prediction& each : simulated.predictions) {
    fields["strategies"][std::string(name(each.strategy))] = {
        {"latency_us", each.times.latency_us},
        {"micro_batches", each.micro_batches},
        {"tensors", each.is_group ? "every" : "first"},
        {"device_end_us", each.times.device_end_us}};
  }
  return fields;
}

/// Only those that ParallelMlp would accept.
std::vector<Strategy> strategies_to_simulate(Strategy asked, int devices) {
  std::vector<Strategy> strategies{asked};
  if (asked == Strategy::kAuto) strategies.assign(sim::kStrategies.begin(), sim::kStrategies.end());
  if (devices % 2 != 0) std::erase(strategies, Strategy::kHybrid);
  if (strategies.empty()) {
    throw InvalidArgument(fmt::format(
        "--strategy is 'hybrid', which needs an even number of devices, but got {}", devices));
  }
  return strategies;
}

Simulated simulate_strategies(sim::Comparison& comparison,
                              const std::vector<Strategy>& strategies) {
  Progress progress(strategies.size() + 1);
  progress.step("one GPU");
  Simulated simulated{comparison.one_gpu_us(), comparison.one_gpu_library_us()};
  for (const Strategy strategy : strategies) {
    progress.step(name(strategy));
    simulated.predictions.push_back(comparison.predict(strategy));
  }
  return simulated;
}

void simulate_problem(SimulateFlags& flags) {
  const Problem problem = flags.problem.resolve();
  require_dense(problem.models.front(), "simulate");
  const sim::Scenario scenario = scenario_of(flags, problem);
  sim::Comparison comparison(scenario);
  const std::vector<Strategy> strategies =
      strategies_to_simulate(parse_strategy(flags.strategy), scenario.conditions.devices.count);
  flags.report.refuse_same_file("--trace", flags.trace);
  const auto trace = flags.trace ? std::optional(open_output(*flags.trace)) : std::nullopt;
  flags.report.open();

  const Simulated simulated = simulate_strategies(comparison, strategies);
  print_scenario(scenario, problem.models.front());
  print_simulated(simulated);
  if (trace) {
    const std::string events = sim::to_trace_events(comparison.timeline_of(simulated.best()),
                                                    simulated_noun(scenario.conditions.devices));
    trace->write({std::as_bytes(std::span(events))});
    fmt::print("\nWrote {} for {}, which Perfetto opens.\n", *flags.trace,
               name(simulated.best().strategy));
  }
  flags.report.write("simulate", problem.device,
                     simulated_fields(scenario, problem.models.front(), simulated));
}

}  // namespace

void add_simulate(CLI::App& app) {
  CLI::App* verb =
      app.add_subcommand("simulate", "Predict each strategy's latency on a described machine");
  const auto flags = std::make_shared<SimulateFlags>();
  flags->problem.add_to(*verb, {.runs = false});
  verb->add_option("--layers", flags->layers, "Repeat the block's layers into a chain of so many")
      ->check(integer_from(1, kMaxLayers))
      ->capture_default_str();
  verb->add_option("--machine", flags->machine, "A machine file, or one of " + machine_names())
      ->capture_default_str();
  CLI::Option* gpus =
      verb->add_option("--gpus", flags->gpus, "GPUs to use; by default all, up to 8")
          ->check(integer_from(1, sim::kMostDevices));
  verb->add_option("--partitions", flags->partitions, "Split one GPU into so many devices")
      ->check(integer_from(1, kMaxDevices))
      ->excludes(gpus);
  verb->add_option("--tensors", flags->tensors,
                   "x and y lie on the first GPU, on every GPU, or as is usual for each strategy")
      ->check(CLI::IsMember({"usual", "first", "every"}))
      ->capture_default_str();
  verb->add_option("--power", flags->power,
                   "By default burst for GPUs, and sustained for partitions")
      ->check(CLI::IsMember({"burst", "sustained"}));
  verb->add_option("--strategy", flags->strategy,
                   "auto for all, or pipeline, micro_batch, tensor, tensor_pipelined or hybrid")
      ->check(parsed_by(parse_strategy))
      ->capture_default_str();
  verb->add_option("--trace", flags->trace,
                   "The best strategy's trace, for Perfetto; - is standard output")
      ->type_name("FILE");
  flags->report.add_to(*verb);
  verb->callback([flags] { simulate_problem(*flags); });
}

}  // namespace tilepipe::cli
