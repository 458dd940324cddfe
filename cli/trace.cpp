// `tilepipe trace`: when each task ran on which SM, and where the SMs' time went.
#include <fmt/format.h>

#include <algorithm>
#include <memory>
#include <stdexcept>

#include "flag_checks.hpp"
#include "report.hpp"
#include "table.hpp"
#include "tilepipe/errors.hpp"
#include "trace_devices.hpp"
#include "trace_figures.hpp"
#include "traced_call.hpp"
#include "tune/trace_events.hpp"
#include "tune/trace_summary.hpp"
#include "verbs.hpp"

namespace tilepipe::cli {
namespace {

struct TraceFlags {
  ProblemFlags problem;
  ParallelFlags parallel;
  std::string strategy = "pipeline";
  JsonReport report;
  std::optional<std::string> output;
};

void print_call(const Problem& problem, const TracedCall& call, const TraceSummary& summary) {
  const Model& model = problem.models.front();
  const Trial& trial = call.trial;
  Table table;
  table.add_row({"model", model.name + ", random weights"});
  table.add_row({"block", fmt::format("{}, {} tokens, {}", describe(model.block), trial.tokens,
                                      name(trial.dtype))});
  table.add_row(
      {"weights", precision_name(model.weights) +
                      (trial.dequantizes ? ", dequantised before the traced launch" : "")});
  table.add_row({"device", describe_device(problem)});
  table.add_row({"plan", fmt::format("{}{}{}", describe(*trial.route.plan),
                                     trial.route.tuned ? ", tuned" : "",
                                     problem.options.pipelined ? "" : ", one launch per stage")});
  table.add_row({"error", describe_error(trial)});
  table.add_row({"latency", fmt::format("{:.1f} us, and {:.1f} us when traced", trial.latency_us,
                                        call.traced_latency_us)});
  table.add_row({"span", fmt::format("{:.1f} us, with {} tasks on {} of {} {}s", summary.span_us,
                                     call.trace.tasks.size(), summary.busy_workers, summary.workers,
                                     worker_noun(problem.device))});
  table.print();
}

void print_phases(const TraceSummary& summary, Device device) {
  Table table({"phase", fmt::format("us per {}", worker_noun(device)), "share"});
  for (const Phase phase : kPhases) {
    table.add_row({label(phase), fine_time_text(summary.phase_us[static_cast<int>(phase)]),
                   fmt::format("{:.1f}%", percent(summary, phase))});
  }
  fmt::print("\n");
  table.print();
}

void print_stages(const TraceSummary& summary) {
  Table table(stage_headings({"stage"}));
  int index = 0;
  for (const StageSummary& stage : summary.stages) {
    table.add_row(stage_row({std::to_string(index++)}, stage));
  }
  fmt::print("\nEach stage's begin and end, and the mean times of its tasks, in us:\n");
  table.print();
}

Json report_fields(const Problem& problem, const TracedCall& call, const TraceSummary& summary) {
  Json fields = to_json(problem.models.front());
  fields.update(to_json(call.trial));
  fields.update({{"pipelined", problem.options.pipelined},
                 {"traced_latency_us", call.traced_latency_us},
                 {"span_us", summary.span_us},
                 {"workers", summary.workers},
                 {"busy_workers", summary.busy_workers}});
  fields["percent"] = percent_json(summary);
  for (const StageSummary& stage : summary.stages) fields["stages"].push_back(to_json(stage));
  return fields;
}

void trace_problem(const CLI::App& verb, TraceFlags& flags) {
  const Problem problem = flags.problem.resolve();
  const std::optional<ParallelProblem> parallel = flags.parallel.resolve(verb, problem);
  if (!parallel && verb.count("--strategy") > 0) {
    throw InvalidArgument("--strategy needs --devices or --partitions");
  }
  flags.report.refuse_same_file("--output", flags.output);
  const auto output = flags.output ? std::optional(open_output(*flags.output)) : std::nullopt;
  flags.report.open();

  WriteEvents write_events;
  if (output) {
    write_events = [&](const std::string& events) {
      output->write({std::as_bytes(std::span(events))});
      fmt::print("\nWrote {}, which Perfetto opens.\n", *flags.output);
    };
  }
  if (parallel) {
    return trace_devices(*parallel, parse_strategy(flags.strategy), write_events, flags.report);
  }

  const TracedCall call = trace_call(problem);
  const TraceSummary summary = summarize(call.trace, usable_workers(problem));
  print_call(problem, call, summary);
  print_phases(summary, problem.device);
  print_stages(summary);
  if (write_events) write_events(to_trace_events(call.trace, worker_noun(problem.device)));
  flags.report.write("trace", problem.device, report_fields(problem, call, summary));
  if (!call.trial.passed()) throw std::runtime_error(explain_failure(call.trial));
}

}  // namespace

void add_trace(CLI::App& app) {
  CLI::App* verb = app.add_subcommand("trace", "Show when each task ran, and where the time went");
  const auto flags = std::make_shared<TraceFlags>();
  flags->problem.add_to(*verb, {});
  flags->parallel.add_to(*verb, /*lists=*/false);
  verb->add_option("--strategy", flags->strategy,
                   "On several devices: pipeline, tensor_pipelined, hybrid or auto")
      ->check(parsed_by(parse_strategy))
      ->capture_default_str();
  verb->add_option("--output", flags->output, "The trace, for Perfetto; - is standard output")
      ->type_name("FILE");
  flags->report.add_to(*verb);
  verb->callback([verb, flags] { trace_problem(*verb, *flags); });
}

}  // namespace tilepipe::cli
