// `tilepipe trace`: when each task ran on which SM, and where the SMs' time went. The conditions
// are those in which `bench` times a call.
#include <algorithm>
#include <array>
#include <memory>

#include "measure/trace_events.hpp"
#include "problem.hpp"
#include "progress.hpp"
#include "results.hpp"
#include "strategy_blocks.hpp"
#include "verbs.hpp"

namespace tilepipe::cli {
namespace {

/// The traced call is the last of this long a run, so the clocks are up and the stream is busy.
constexpr double kWarmUpUs = 20e3;
constexpr int kChartColumns = 64;
constexpr const char* kFineTime = "{:.2f}";
/// The ramp and the tail belong to a launch, and not to one of its stages.
constexpr std::array kTaskPhases{Phase::kWaiting, Phase::kMainLoop, Phase::kReduction,
                                 Phase::kEpilogue};

struct TraceFlags {
  ProblemFlags problem;
  Strategy strategy = Strategy::kPipeline;
  Outputs outputs;
  const Output* output = nullptr;
};

struct TracedCall {
  /// Its error is the traced call's, and its latency that of calls without a trace.
  Measurement result;
  double traced_latency_us = 0;
  Timeline timeline = {};
  /// What the report has beside the fields of every trace.
  Json fields = {};
};

TracedCall time_and_trace(const Candidate& plain, const Candidate& traced, Progress& progress) {
  progress.step("timing and tracing");
  const std::vector<Measurement> results = measure({plain, traced}, {.limit_s = 1}, kWarmUpUs);
  TracedCall call{results[1], results[1].latency_us};
  call.result.latency_us = results[0].latency_us;
  progress.clear();
  return call;
}

std::string label(Phase phase) {
  std::string text(name(phase));
  std::ranges::replace(text, '_', ' ');
  return text;
}

/// The times are those of the time line, and a stage without tasks is left out.
Json summary_json(const DeviceTrace& device, int workers) {
  const TraceSummary summary = summarize(device.trace, workers);
  Json json = {{"span_us", summary.span_us},
               {"workers", summary.workers},
               {"busy_workers", summary.busy_workers}};
  for (const Phase phase : kPhases) {
    const double idle_share = phase == Phase::kTail ? 1 : 0;
    json["percent"][std::string(name(phase))] =
        100 * (summary.span_us == 0 ? idle_share
                                    : summary.phase_us[static_cast<int>(phase)] / summary.span_us);
  }
  json["stages"] = Json::array();
  for (std::size_t layer = 0; layer < summary.stages.size(); ++layer) {
    const StageSummary& stage = summary.stages[layer];
    if (stage.tasks == 0) continue;
    Json times = {{"layer", layer},
                  {"tasks", stage.tasks},
                  {"begin_us", microseconds(device.offset_ns) + stage.begin_us},
                  {"end_us", microseconds(device.offset_ns) + stage.end_us}};
    for (const Phase phase : kTaskPhases)
      times[fmt::format("{}_us", name(phase))] = stage.phase_us[static_cast<int>(phase)];
    times.update({{"signal_us", stage.signal_us}, {"input_wait_us", stage.input_wait_us}});
    json["stages"].push_back(times);
  }
  return json;
}

/// `where` says what it ran on, and how. `span` follows its length.
void print_call(const Problem& problem, const TracedCall& call, const std::vector<Row>& where,
                const std::string& span = "") {
  const Model& model = problem.models.front();
  std::vector<Row> rows{
      {"model", model.name + ", random weights"},
      {"block", fmt::format("{}, {} tokens, {}", describe(model, problem.layers),
                            problem.tokens.front(), name(problem.dtype))},
      {"weights", precision_name(model.weights) +
                      (call.result.dequantizes ? ", dequantised before the traced launch" : "")}};
  rows.insert(rows.end(), where.begin(), where.end());
  rows.push_back({"error", describe_error(call.result)});
  rows.push_back({"latency", fmt::format("{:.1f} us, and {:.1f} us when traced",
                                         call.result.latency_us, call.traced_latency_us)});
  rows.push_back({"span", fmt::format("{:.1f} us{}", microseconds(call.timeline.span_ns), span)});
  print_rows(rows);
}

/// The last of `columns` names a stage, and the figures follow it.
void print_stages(const Json& stages, std::vector<Column> columns) {
  fmt::print("\nEach {}'s begin and end, and the mean times of its tasks, in us:\n",
             columns.back().heading);
  columns.insert(
      columns.end(),
      {{"tasks", "tasks"}, {"begin", "begin_us", kFineTime}, {"end", "end_us", kFineTime}});
  for (const Phase phase : kTaskPhases)
    columns.emplace_back(label(phase), fmt::format("{}_us", name(phase)), kFineTime);
  columns.insert(columns.end(),
                 {{"signal", "signal_us", kFineTime}, {"input wait", "input_wait_us", kFineTime}});
  print_records(stages, columns);
}

TracedCall trace_one_device(const Problem& problem) {
  const Options options = problem.on_own_kernel();
  Progress progress(2);
  progress.step("making random data");
  Harness harness(
      random_operation(problem.device, problem.models.front().spec(problem.tokens.front())));
  const auto [traced, buffer] = harness.record_traced(options);
  TracedCall call = time_and_trace(harness.record(options), traced, progress);
  call.timeline = make_timeline({{"tilepipe", buffer.trace()}}, /*has_one_clock=*/true);
  Json summary = summary_json(call.timeline.devices.front(), problem.usable_workers());

  print_call(
      problem, call,
      {{"device", problem.describe_device()},
       {"plan", fmt::format("{}{}{}", call.result.choice, call.result.route.tuned ? ", tuned" : "",
                            options.pipelined ? "" : ", one launch per stage")}},
      fmt::format(", with {} tasks on {} of {} {}s",
                  call.timeline.devices.front().trace.tasks.size(), summary["busy_workers"].dump(),
                  summary["workers"].dump(), problem.worker_noun()));
  std::vector<Row> phases;
  for (const Phase phase : kPhases) {
    const double percent = summary["percent"][std::string(name(phase))];
    phases.push_back({label(phase),
                      fmt::format("{:.2f}", percent / 100 * microseconds(call.timeline.span_ns)),
                      fmt::format("{:.1f}%", percent)});
  }
  fmt::print("\n");
  print_rows(phases, {"phase", fmt::format("us per {}", problem.worker_noun()), "share"});
  print_stages(summary["stages"], {Column("stage", "layer")});

  for (Json& stage : summary["stages"]) stage.erase("layer");  // That is its place in the list.
  call.fields = merged({{"pipelined", options.pipelined}}, summary);
  return call;
}

void require_tasks(Strategy strategy, std::string_view why) {
  if (strategy != Strategy::kMicroBatch && strategy != Strategy::kTensor) return;
  throw InvalidArgument(
      fmt::format("'{}' runs on cuBLASLt, but only tilepipe's own tasks can be traced{}{}",
                  name(strategy), why.empty() ? "" : ". It was taken because ", why));
}

void print_devices(const Problem& problem, const Timeline& timeline, const Json& traces) {
  const auto end = [](const Json& trace) {
    return fmt::format("{:.1f}", trace["begin_us"].get<double>() + trace["span_us"].get<double>());
  };
  std::vector<Column> columns{{"device", "name"},
                              {"begin", "begin_us"},
                              {"end", end},
                              {"multiplying", "multiplying_us"},
                              {"overlapped", "overlapped_us"}};
  for (const Phase phase : kPhases)
    columns.emplace_back(label(phase), fmt::format("percent/{}", name(phase)), "{:.1f}%");
  fmt::print("\nEach device's times in us, and the phases from its begin to its end:\n");
  print_records(traces, columns);

  constexpr std::string_view kShades = " .:+#";
  Json stages = Json::array();
  std::vector<Row> chart;
  for (const Json& trace : traces) {
    for (const Json& stage : trace["stages"])
      stages.push_back(merged(stage, {{"name", trace["name"]}}));
    std::string bar;
    for (const double busy :
         multiplying_workers(timeline, static_cast<int>(chart.size()), kChartColumns)) {
      const double share = std::min(1.0, busy / trace["workers"].get<double>());
      bar += kShades[std::lround(share * (kShades.size() - 1))];
    }
    chart.push_back({trace["name"].get<std::string>(), "|" + bar + "|"});
  }
  print_stages(stages, {{"device", "name"}, {"layer", "layer"}});
  fmt::print("\nThe {}s in a main loop over the span, from none to all ({}):\n",
             problem.worker_noun(), kShades);
  print_rows(chart);
}

Json device_json(const Problem& problem, const Timeline& timeline, int member,
                 const std::vector<std::string>& plans) {
  const DeviceTrace& device = timeline.devices[member];
  const std::optional<std::uint64_t> overlap_ns = overlapped_ns(timeline, member);
  return merged({{"name", device.name},
                 {"plans", plans},
                 {"begin_us", microseconds(device.offset_ns)},
                 {"multiplying_us", microseconds(multiplying_ns(timeline, member))},
                 {"overlapped_us", overlap_ns ? Json(microseconds(*overlap_ns)) : Json()}},
                summary_json(device, problem.usable_workers(member)));
}

TracedCall trace_devices(const Problem& problem, Strategy strategy) {
  require_tasks(strategy, "");
  const DeviceSet& devices = problem.device_sets.front();
  const std::int64_t tokens = problem.tokens.front();
  Progress progress(2);
  progress.step("building the block");
  const RandomBlock data(problem.device, problem.models.front().spec(tokens, problem.layers));
  const Harness harness(chain_operation(data, tokens));
  const StrategyBlocks blocks(data, {.devices = devices.members,
                                     .strategy = strategy,
                                     .max_tokens = tokens,
                                     .options = problem.options});
  const Strategy ran_as = choice_at(blocks.front(), tokens).strategy;
  const std::string fallback_reason = blocks.front().fallback_reason();
  require_tasks(ran_as, fallback_reason.empty() ? "it was fastest" : fallback_reason);

  ParallelProbe probe(blocks.front(), tokens);
  const Candidate plain = blocks.record(harness, tokens);
  TracedCall call =
      time_and_trace(plain, blocks.record(harness, tokens, probe.overrides), progress);
  call.result.route = {problem.device.is_cpu() ? "cpu"
                                               : "hopper"};  // Only one kernel links devices.
  std::vector<DeviceTrace> traces(devices.size());
  for (int member = 0; member < devices.size(); ++member)
    traces[member].name = devices.name(member);
  for (const auto& [member, buffer] : probe.buffers) traces[member].trace = buffer.trace();
  call.timeline = make_timeline(std::move(traces), devices.kind() != DeviceSet::Kind::kGpu);

  call.fields = {{"layers", problem.layers},
                 {"devices", to_json(devices)},
                 {"strategy", name(strategy)},
                 {"ran_as", name(ran_as)},
                 {"fallback_reason", or_null(fallback_reason)},
                 {"span_us", microseconds(call.timeline.span_ns)},
                 {"clocks_aligned", call.timeline.has_one_clock}};
  for (int member = 0; member < devices.size(); ++member)
    call.fields["traces"].push_back(
        device_json(problem, call.timeline, member, probe.plans[member]));

  std::vector<Row> where{
      {"devices", describe(devices)},
      {"",
       call.timeline.has_one_clock
           ? caveat(devices)
           : "The GPUs' clocks are not aligned: each one's time counts from its own first block."},
      {"strategy", std::string(name(ran_as))}};
  if (!fallback_reason.empty()) where.push_back({"fallback", fallback_reason});
  print_call(problem, call, where);
  print_devices(problem, call.timeline, call.fields["traces"]);
  return call;
}

void trace_problem(const CLI::App& verb, const TraceFlags& flags) {
  const Problem problem = flags.problem.resolve();
  if (problem.device_sets.empty() && verb.count("--strategy") > 0) {
    throw InvalidArgument("--strategy needs --devices or --partitions");
  }
  if (problem.tokens.front() == 0) {
    throw InvalidArgument("--tokens is 0, but a trace needs at least one token");
  }
  if (problem.options.kernel == Kernel::kCublasLt) {
    throw InvalidArgument("--kernel is 'cublaslt', but only tilepipe's own tasks can be traced");
  }
  const TracedCall call = problem.device_sets.empty() ? trace_one_device(problem)
                                                      : trace_devices(problem, flags.strategy);
  if (flags.output->path) {
    flags.output->write(to_trace_events(call.timeline, problem.worker_noun()));
    fmt::print("\nWrote {}, which Perfetto opens.\n", *flags.output->path);
  }
  Json fields = cell_json(problem.models.front(), problem.tokens.front(), to_json(call.result));
  fields.update({{"dtype", name(problem.dtype)},
                 {"passed", call.result.passed()},
                 {"traced_latency_us", call.traced_latency_us}});
  flags.outputs.write_report(problem.device, merged(fields, call.fields));
  fail_unless_passed(call.result, problem.dtype);
}

}  // namespace

void add_trace(CLI::App& app) {
  CLI::App* verb = app.add_subcommand("trace", "Show when each task ran, and where the time went");
  const auto flags = std::make_shared<TraceFlags>();
  flags->problem.add_to(*verb, {.parallel = true});
  add_named_option(*verb, "--strategy", flags->strategy, parse_strategy,
                   "On several devices: pipeline, tensor_pipelined, hybrid or auto")
      ->default_str("pipeline");
  flags->output = &flags->outputs.add(*verb, "--output", "The trace, for Perfetto");
  flags->outputs.run(*verb, [verb, flags] { trace_problem(*verb, *flags); });
}

}  // namespace tilepipe::cli
