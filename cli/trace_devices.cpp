#include "trace_devices.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "bench_figures.hpp"
#include "table.hpp"
#include "trace_figures.hpp"
#include "traced_devices.hpp"
#include "tune/trace_events.hpp"

namespace tilepipe::cli {
namespace {

constexpr int kChartColumns = 64;

/// Times are those of the time line.
struct DeviceSummary {
  std::string name;
  TraceSummary own;
  double begin_us = 0;
  double multiplying_us = 0;
  std::optional<double> overlapped_us = std::nullopt;
  std::vector<std::string> plans = {};
};

double in_us(std::uint64_t time_ns) {
  return static_cast<double>(time_ns) / 1e3;
}

DeviceSummary summarize_device(const ParallelProblem& problem, const TracedDevices& call,
                               int device) {
  const DeviceTrace& traced = call.timeline.devices[device];
  // On the CPU, only the threads that had a task count.
  const int sms = problem.device_sets.front().sms(device).value_or(1);
  DeviceSummary summary{
      traced.name, summarize(traced.trace, std::min(sms, problem.options.max_sms.value_or(sms))),
      in_us(traced.offset_ns), in_us(multiplying_ns(call.timeline, device))};
  if (const auto overlap = overlapped_ns(call.timeline, device)) {
    summary.overlapped_us = in_us(*overlap);
  }
  for (StageSummary& layer : summary.own.stages) {
    layer.begin_us += summary.begin_us;
    layer.end_us += summary.begin_us;
  }
  for (const TracedStep& step : call.steps) {
    if (step.device == device) summary.plans.push_back(step.plan);
  }
  return summary;
}

void print_parallel_call(const ParallelProblem& problem, const TracedDevices& call) {
  const Model& model = problem.models.front();
  const DeviceSet& devices = problem.device_sets.front();
  Table table;
  table.add_row({"model", model.name + ", random weights"});
  table.add_row({"block", fmt::format("{}, {} tokens, {}", problem.describe_block(model),
                                      call.trial.tokens, name(problem.dtype))});
  table.add_row({"weights", precision_name(model.weights)});
  table.add_row({"devices", describe(devices)});
  table.add_row({"", call.timeline.has_one_clock
                         ? caveat(devices)
                         : "The GPUs' clocks are not aligned: each one's time counts from its own "
                           "first block."});
  table.add_row({"strategy", std::string(name(call.ran_as))});
  if (!call.fallback_reason.empty()) table.add_row({"fallback", call.fallback_reason});
  table.add_row({"error", describe_error(call.trial)});
  table.add_row({"latency", fmt::format("{:.1f} us, and {:.1f} us when traced",
                                        call.trial.latency_us, call.traced_latency_us)});
  table.add_row({"span", fmt::format("{:.1f} us", in_us(call.timeline.span_ns))});
  table.print();
}

void print_device_phases(const std::vector<DeviceSummary>& summaries) {
  std::vector<std::string> headings{"device", "begin", "end", "multiplying", "overlapped"};
  for (const Phase phase : kPhases) headings.push_back(label(phase));
  Table table(headings);
  for (const DeviceSummary& device : summaries) {
    std::vector<std::string> row{device.name, time_text(device.begin_us),
                                 time_text(device.begin_us + device.own.span_us),
                                 time_text(device.multiplying_us), time_text(device.overlapped_us)};
    for (const Phase phase : kPhases) {
      row.push_back(fmt::format("{:.1f}%", percent(device.own, phase)));
    }
    table.add_row(row);
  }
  fmt::print("\nEach device's times in us, and the phases from its begin to its end:\n");
  table.print();
}

void print_device_layers(const std::vector<DeviceSummary>& summaries) {
  Table table(stage_headings({"device", "layer"}));
  for (const DeviceSummary& device : summaries) {
    for (std::size_t layer = 0; layer < device.own.stages.size(); ++layer) {
      const StageSummary& stage = device.own.stages[layer];
      if (stage.tasks > 0) table.add_row(stage_row({device.name, std::to_string(layer)}, stage));
    }
  }
  fmt::print("\nEach layer's begin and end, and the mean times of its tasks, in us:\n");
  table.print();
}

void print_chart(const Timeline& timeline, const std::vector<DeviceSummary>& summaries,
                 std::string_view noun) {
  constexpr std::string_view kShades = " .:+#";
  Table table;
  for (int device = 0; device < std::ssize(summaries); ++device) {
    std::string bar;
    for (const double workers : multiplying_workers(timeline, device, kChartColumns)) {
      const double share = std::min(1.0, workers / summaries[device].own.workers);
      bar += kShades[std::lround(share * (kShades.size() - 1))];
    }
    table.add_row({summaries[device].name, "|" + bar + "|"});
  }
  fmt::print("\nThe {}s in a main loop over the span, from none to all ({}):\n", noun, kShades);
  table.print();
}

Json device_json(const DeviceSummary& device) {
  Json json = {{"name", device.name},
               {"plans", device.plans},
               {"begin_us", device.begin_us},
               {"span_us", device.own.span_us},
               {"workers", device.own.workers},
               {"busy_workers", device.own.busy_workers},
               {"multiplying_us", device.multiplying_us},
               {"overlapped_us", or_null(device.overlapped_us)},
               {"percent", percent_json(device.own)},
               {"stages", Json::array()}};
  for (std::size_t layer = 0; layer < device.own.stages.size(); ++layer) {
    if (device.own.stages[layer].tasks == 0) continue;
    Json stage = {{"layer", layer}};
    stage.update(to_json(device.own.stages[layer]));
    json["stages"].push_back(stage);
  }
  return json;
}

}  // namespace

void trace_devices(const ParallelProblem& problem, Strategy strategy,
                   const WriteEvents& write_events, JsonReport& report) {
  const TracedDevices call = trace_parallel_call(problem, strategy);
  const DeviceSet& devices = problem.device_sets.front();
  std::vector<DeviceSummary> summaries;
  summaries.reserve(devices.size());
  for (int device = 0; device < devices.size(); ++device) {
    summaries.push_back(summarize_device(problem, call, device));
  }
  print_parallel_call(problem, call);
  print_device_phases(summaries);
  print_device_layers(summaries);
  print_chart(call.timeline, summaries, worker_noun(problem.device));
  if (write_events) write_events(to_trace_events(call.timeline, worker_noun(problem.device)));

  Json fields = to_json(problem.models.front());
  fields.update(to_json(call.trial));
  fields.update({{"layers", problem.layers},
                 {"devices", to_json(devices)},
                 {"strategy", name(strategy)},
                 {"ran_as", name(call.ran_as)},
                 {"fallback_reason", or_null(call.fallback_reason)},
                 {"traced_latency_us", call.traced_latency_us},
                 {"span_us", in_us(call.timeline.span_ns)},
                 {"clocks_aligned", call.timeline.has_one_clock}});
  for (const DeviceSummary& device : summaries) fields["traces"].push_back(device_json(device));
  report.write("trace", problem.device, fields);
  if (!call.trial.passed()) throw std::runtime_error(explain_failure(call.trial));
}

}  // namespace tilepipe::cli
