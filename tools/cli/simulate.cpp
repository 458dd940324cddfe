// `tilepipe simulate`: each strategy's latency on a described machine, with no GPU.
#include <fmt/format.h>

#include <algorithm>
#include <memory>

#include "problem.hpp"
#include "progress.hpp"
#include "sim/comparison.hpp"
#include "sim/experts.hpp"
#include "verbs.hpp"

namespace tilepipe::cli {
namespace {

struct SimulateFlags {
  ProblemFlags problem;
  Outputs outputs;
  std::string machine = "h100-nvswitch";
  std::optional<int> gpus;
  std::optional<int> partitions;
  std::string tensors = "usual";
  std::optional<std::string> power;
  int layers = 2;
  Strategy strategy = Strategy::kAuto;
  const Output* trace = nullptr;
};

sim::Scenario scenario_of(const SimulateFlags& flags, const Problem& problem) {
  const Model& model = problem.models.front();
  if (flags.layers != 2) require_dense(model, "--layers");
  if (flags.strategy != Strategy::kAuto) require_dense(model, "--strategy");
  if (flags.tensors != "usual") require_dense(model, "--tensors");
  if (model.block.gated && flags.layers != 2) {
    throw InvalidArgument(fmt::format("--layers is {}, but a gated block has 2", flags.layers));
  }
  const Machine machine = load_machine(flags.machine, "--machine");
  const int in_one_node = machine.links ? std::min(machine.links->gpus, kMaxDevices) : 1;
  // Each as it is measured: partitions by `tilepipe bench`, and nodes in the published work.
  const bool is_sustained =
      flags.power ? *flags.power == "sustained" : flags.partitions.has_value();
  return {
      {machine,
       {flags.partitions.value_or(flags.gpus.value_or(in_one_node)), flags.partitions.has_value()},
       is_sustained ? sim::Power::kSustained : sim::Power::kBurst},
      model.spec(problem.tokens.front(), flags.layers).shape,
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
  print_rows({{"model", model.name},
              {"block", fmt::format("{}, {} tokens{}", describe(model.block), scenario.shape.tokens,
                                    layers == 2 ? "" : fmt::format(", as a chain of {}", layers))},
              {"machine", fmt::format("{}, {} x {} of {} SMs", scenario.conditions.machine.name,
                                      devices.count, simulated_noun(devices),
                                      sim::sms_of_each(scenario.conditions.machine, devices))},
              {"power", scenario.conditions.power == sim::Power::kBurst
                            ? "burst: one call on rested GPUs"
                            : "sustained: calls follow one another"}});
}

Json json_of(const sim::Prediction& prediction) {
  return {{"latency_us", prediction.times.latency_us},
          {"micro_batches", prediction.micro_batches},
          {"tensors", prediction.is_group ? "every" : "first"},
          {"device_end_us", prediction.times.device_end_us}};
}

void print_predictions(const Json& report) {
  const double one_gpu_us = report["one_gpu"]["latency_us"];
  std::vector<Row> rows;
  const auto add_row = [&](const std::string& what, double latency_us, int micro_batches,
                           bool is_group) {
    rows.push_back({what, fmt::format("{:.1f}", latency_us),
                    fmt::format("{:.2f}x", one_gpu_us / latency_us), std::to_string(micro_batches),
                    is_group ? "every GPU" : "the first GPU"});
  };
  add_row("one GPU", one_gpu_us, 1, false);
  add_row("one GPU, cuBLASLt", report["one_gpu"]["cublaslt_us"], 1, false);
  const auto add_prediction = [&](const std::string& what, const Json& each) {
    add_row(what, each["latency_us"], each["micro_batches"], each["tensors"] == "every");
  };
  for (const auto& [strategy, each] : report["strategies"].items()) add_prediction(strategy, each);
  if (const Json& serial = report["serial_copies"]; !serial.is_null())
    add_prediction("micro_batch, serial copies", serial);
  fmt::print("\n");
  print_rows(rows, {"strategy", "simulated us", "over one GPU", "micro-batches", "x and y on"});
  if (report["strategies"].size() == 1) return;
  const std::string best = report["best"];
  fmt::print(
      "\nThe best strategy in this simulation is {}{}.\n", best,
      report["strategies"][best]["latency_us"] > one_gpu_us ? ", but one whole GPU is faster" : "");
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

/// Both add to `report`, and print it. They return the time line of its best strategy, if wanted.
sim::Timeline simulate_experts(const sim::Scenario& scenario, const Model& model, Json& report) {
  const sim::Conditions& conditions = scenario.conditions;
  const ExpertShape shape{scenario.shape, model.block.experts, model.block.top_k};
  const double one_gpu_us =
      sim::play_experts({conditions.machine, {}, conditions.power}, shape, {}).latency_us();
  report["one_gpu"] = {{"latency_us", one_gpu_us}};
  std::vector<Row> rows{{"one GPU", fmt::format("{:.1f}", one_gpu_us), "1.00x", "0.0"}};
  std::optional<sim::ExpertPhases> best;
  for (const auto& [label, exchange] : {std::pair{"ParallelMoe", sim::Exchange::kNeededRows},
                                        {"all_gather", sim::Exchange::kAllRows}}) {
    if (best && report["gpus"] == 1) break;
    const sim::ExpertPhases each = sim::play_experts(conditions, shape, exchange);
    if (!best || each.latency_us() < best->latency_us()) {
      best = each;
      report["best"] = label;
    }
    report["strategies"][label] = {{"latency_us", each.latency_us()},
                                   {"dispatch_us", each.dispatch_us},
                                   {"combine_us", each.combine_us}};
    rows.push_back({label, fmt::format("{:.1f}", each.latency_us()),
                    fmt::format("{:.2f}x", one_gpu_us / each.latency_us()),
                    fmt::format("{:.1f}", each.dispatch_us + each.combine_us)});
  }
  print_scenario(scenario, model);
  fmt::print("\n");
  print_rows(rows, {"strategy", "simulated us", "over one GPU", "of that, exchange"});
  return best.value().timeline(conditions.devices.count);
}

sim::Timeline simulate_block(const SimulateFlags& flags, const sim::Scenario& scenario,
                             const Model& model, Json& report) {
  sim::Comparison comparison(scenario);
  const std::vector<Strategy> strategies =
      strategies_to_simulate(flags.strategy, scenario.conditions.devices.count);

  Progress progress(strategies.size() + 1);
  progress.step("one GPU");
  report["one_gpu"] = {{"latency_us", comparison.one_gpu_us()},
                       {"cublaslt_us", comparison.one_gpu_library_us()}};
  report["serial_copies"] = nullptr;
  std::optional<sim::Prediction> best;
  for (const Strategy strategy : strategies) {
    progress.step(name(strategy));
    const sim::Prediction each = comparison.predict(strategy);
    if (!best || each.times.latency_us < best->times.latency_us) best = each;
    report["strategies"][std::string(name(strategy))] = json_of(each);
    // Ranks and partitions have no copy engine to overlap with.
    if (strategy == Strategy::kMicroBatch && !each.is_group && report["gpus"] > 1)
      report["serial_copies"] = json_of(comparison.predict_serial_copies());
  }
  report["best"] = name(best->strategy);
  progress.clear();

  print_scenario(scenario, model);
  print_predictions(report);
  return flags.trace->path ? comparison.timeline_of(*best) : sim::Timeline();
}

void simulate_problem(const SimulateFlags& flags) {
  const Problem problem = flags.problem.resolve();
  const Model& model = problem.models.front();
  const sim::Scenario scenario = scenario_of(flags, problem);
  const sim::Devices& devices = scenario.conditions.devices;
  sim::validate(scenario);
  Json report = {
      {"simulated", true},
      {"layers", scenario.shape.layer_count},
      {"machine", scenario.conditions.machine.name},
      {"gpus", devices.are_partitions ? 1 : devices.count},
      {"partitions", or_null(flags.partitions)},
      {"power", scenario.conditions.power == sim::Power::kBurst ? "burst" : "sustained"}};
  const sim::Timeline timeline = model.has_experts()
                                     ? simulate_experts(scenario, model, report)
                                     : simulate_block(flags, scenario, model, report);
  if (flags.trace->path) {
    flags.trace->write(sim::to_trace_events(timeline, simulated_noun(devices)));
    fmt::print("\nWrote {} for {}, which Perfetto opens.\n", *flags.trace->path,
               report["best"].get<std::string>());
  }
  flags.outputs.write_report(problem.device, cell_json(model, scenario.shape.tokens, report));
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
  verb->add_option(
          "--machine", flags->machine,
          fmt::format("A machine file, or one of {}", fmt::join(shipped_machine_names(), ", ")))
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
  add_named_option(*verb, "--strategy", flags->strategy, parse_strategy,
                   "auto for all, or pipeline, micro_batch, tensor, tensor_pipelined or hybrid")
      ->default_str("auto");
  flags->trace = &flags->outputs.add(*verb, "--trace", "The best strategy's trace, for Perfetto");
  flags->outputs.run(*verb, [flags] { simulate_problem(*flags); });
}

}  // namespace tilepipe::cli
