// `tilepipe selftest`: checks on the user's own hardware what the project's tests cannot reach.
#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <memory>
#include <optional>
#include <set>
#include <stdexcept>
#include <utility>

#include "bench_figures.hpp"
#include "flag_checks.hpp"
#include "problem.hpp"
#include "progress.hpp"
#include "report.hpp"
#include "selftest_suite.hpp"
#include "table.hpp"
#include "tilepipe/errors.hpp"
#include "verbs.hpp"

namespace tilepipe::cli {
namespace {

struct SelftestFlags {
  std::optional<Device> device;
  DeviceFlags devices;
  JsonReport report;
  std::string suite = "all";
  /// No call here takes more than milliseconds, so a failure need not take the usual ten seconds.
  Options options{.timeout_s = 2};
};

struct Finding {
  std::string row;
  std::string column;
  Verdict verdict = {};
  std::string failure = {};
  double seconds = 0;

  [[nodiscard]] bool failed() const { return !failure.empty(); }
  [[nodiscard]] bool skipped() const { return !verdict.why_skipped.empty(); }
  [[nodiscard]] bool passed() const { return !failed() && !skipped(); }
};

/// A failed check may have left calls behind, whose errors must not count against the next one.
void drain_devices(Finding& failed) {
  try {
    check();
  } catch (const std::exception& error) {
    if (failed.failure != error.what()) failed.failure += fmt::format("; then {}", error.what());
  }
}

std::vector<Finding> run_suite(const std::vector<Check>& checks, Progress& progress) {
  std::vector<Finding> findings;
  std::set<std::string> stalled;
  for (const Check& each : checks) {
    progress.step(fmt::format("{}: {}", each.column, each.row));
    Finding& finding = findings.emplace_back(Finding{each.row, each.column});
    const auto start = std::chrono::steady_clock::now();
    try {
      // Each of hundreds of calls would wait for its deadline.
      finding.verdict = stalled.contains(each.column)
                            ? Verdict{.why_skipped = "an earlier check missed its deadline"}
                            : each.run();
    } catch (const TimeoutError& error) {
      finding.failure = error.what();
      stalled.insert(each.column);
    } catch (const std::exception& error) {
      finding.failure = error.what();
      drain_devices(finding);
    }
    finding.seconds =
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  return findings;
}

/// The place of `name` in `names`, which it joins if it is new.
std::size_t place_in(std::vector<std::string>& names, const std::string& name) {
  const std::size_t place = std::ranges::find(names, name) - names.begin();
  if (place == names.size()) names.push_back(name);
  return place;
}

std::string cell_text(const Finding& finding) {
  if (!finding.passed()) return finding.failed() ? "FAILED" : "skipped";
  if (const auto& time_us = finding.verdict.latency_us) {
    return fmt::format("ok {:.1e}, {} us", finding.verdict.relative_error, time_text(*time_us));
  }
  return fmt::format("ok {:.1e}{}", finding.verdict.relative_error,
                     finding.verdict.fallback_reason.empty() ? "" : "*");
}

void print_findings(const Suite& suite, const std::vector<Finding>& findings) {
  std::vector<std::string> headings{"check"};
  std::vector<std::string> labels;
  std::vector<std::vector<std::string>> rows;
  std::vector<std::string> notes;
  for (const Finding& finding : findings) {
    const std::size_t row = place_in(labels, finding.row);
    const std::size_t column = place_in(headings, finding.column);
    if (row == rows.size()) rows.push_back({finding.row});
    rows[row].resize(std::max(rows[row].size(), column + 1));
    rows[row][column] = cell_text(finding);
    if (finding.failed()) {
      place_in(notes,
               fmt::format("FAILED: {}, {}: {}", finding.column, finding.row, finding.failure));
    } else if (finding.skipped()) {
      place_in(notes, "skipped: " + finding.verdict.why_skipped);
    } else if (!finding.verdict.fallback_reason.empty()) {
      place_in(notes, fmt::format("* {} did not run as asked: {}", finding.column,
                                  finding.verdict.fallback_reason));
    }
  }
  if (const std::string text = caveat(suite.devices); !text.empty()) notes.push_back(text);

  fmt::print("The {} on {}, with the worst error against FP32:\n", suite.name,
             describe(suite.devices));
  Table table(headings);
  for (const std::vector<std::string>& row : rows) table.add_row(row);
  table.print();
  for (const std::string& note : notes) fmt::print("{}\n", note);
  fmt::print("\n");
  std::fflush(stdout);
}

Json suite_json(const Suite& suite, const std::vector<Finding>& findings) {
  Json json = {{"name", suite.name}, {"devices", to_json(suite.devices)}};
  for (const Finding& finding : findings) {
    const Verdict& verdict = finding.verdict;
    json["checks"].push_back(
        {{"check", finding.row},
         {"subject", finding.column},
         {"status", finding.passed() ? "passed" : (finding.failed() ? "failed" : "skipped")},
         {"relative_error", finding.passed() ? Json(verdict.relative_error) : Json()},
         {"reason", or_null(finding.failed() ? finding.failure : verdict.why_skipped)},
         {"fallback_reason", or_null(verdict.fallback_reason)},
         {"latency_us", or_null(verdict.latency_us)},
         {"seconds", finding.seconds}});
  }
  return json;
}

void selftest(SelftestFlags& flags) {
  const Device whole = resolve_device(flags.device);
  std::vector<DeviceSet> device_sets = flags.devices.resolve(whole);
  const auto wants = [&](std::string_view suite) {
    return flags.suite == "all" || flags.suite == suite;
  };
  if (device_sets.empty()) {
    device_sets.push_back(wants("strategies") ? default_devices(whole, flags.device.has_value())
                                              : DeviceSet{{whole}});
  }
  const Device first = device_sets.front().device();
  if (flags.suite == "portable" && first.is_cpu()) {
    throw InvalidArgument("--suite is 'portable', but that kernel needs a GPU");
  }
  flags.report.open();

  std::vector<Suite> suites;
  std::size_t total = 0;
  if (wants("portable") && !first.is_cpu()) suites.push_back(portable_suite(first, flags.options));
  if (flags.suite == "fp8" || (wants("fp8") && !first.is_cpu()))
    suites.push_back(quantized_suite(first, flags.options));
  for (const DeviceSet& devices : device_sets) {
    if (wants("strategies")) suites.push_back(strategy_suite(devices, flags.options));
  }
  for (const Suite& suite : suites) total += suite.checks.size();

  Progress progress(total);
  Json reports = Json::array();
  std::size_t passed = 0;
  std::size_t failed = 0;
  for (Suite& suite : suites) {
    // The checks hold the suite's memory, which goes with them.
    const std::vector<Finding> findings = run_suite(std::exchange(suite.checks, {}), progress);
    progress.clear();
    print_findings(suite, findings);
    reports.push_back(suite_json(suite, findings));
    passed += std::ranges::count_if(findings, &Finding::passed);
    failed += std::ranges::count_if(findings, &Finding::failed);
  }
  fmt::print("{} passed, {} failed, {} skipped\n", passed, failed, total - passed - failed);
  flags.report.write("selftest", first, {{"passed", failed == 0}, {"suites", reports}});
  if (failed > 0) throw std::runtime_error(fmt::format("{} of {} checks failed", failed, total));
}

}  // namespace

void add_selftest(CLI::App& app) {
  CLI::App* verb = app.add_subcommand(
      "selftest", "Check the portable kernel, FP8 and every parallel strategy on this machine");
  const auto flags = std::make_shared<SelftestFlags>();
  add_device_flag(*verb, flags->device);
  flags->devices.add_to(*verb, /*lists=*/true);
  verb->add_option("--suite", flags->suite, "What to check")
      ->check(CLI::IsMember({"all", "portable", "fp8", "strategies"}))
      ->capture_default_str();
  verb->add_option("--timeout-s", flags->options.timeout_s, "How long a tile waits for its input")
      ->check(positive_seconds())
      ->capture_default_str();
  flags->report.add_to(*verb);
  verb->footer(
      "By default it takes all GPUs if there are several, else 2 partitions, else 2 threads.");
  verb->callback([flags] { selftest(*flags); });
}

}  // namespace tilepipe::cli
