// `tilepipe selftest`: checks on the user's own hardware what the project's tests cannot reach.
#include <fmt/format.h>

#include <algorithm>
#include <memory>
#include <optional>
#include <set>
#include <stdexcept>
#include <utility>

#include "progress.hpp"
#include "selftest_suite.hpp"
#include "verbs.hpp"

namespace tilepipe::cli {
namespace {

struct SelftestFlags {
  std::optional<Device> device;
  DeviceFlags devices;
  Outputs outputs;
  std::string suite = "all";
  /// No call here takes more than milliseconds, so a failure need not take the usual ten seconds.
  /// A miss in a graph must not end the checks that follow.
  Options options{.timeout_s = 2, .on_timeout = OnTimeout::kNan};
};

/// A failed check may have left calls behind, whose errors must not count against the next one.
std::string after_draining(const std::string& failure) try {
  check();
  return failure;
} catch (const std::exception& error) {
  return failure == error.what() ? failure : fmt::format("{}; then {}", failure, error.what());
}

/// `stalled` holds the subjects that missed a deadline. Each of their hundreds of calls would wait.
Json run_check(const Check& each, std::set<std::string>& stalled) {
  const Stopwatch watch;
  Verdict verdict;
  std::optional<std::string> failure;
  try {
    verdict = stalled.contains(each.column)
                  ? Verdict{.why_skipped = "an earlier check missed its deadline"}
                  : each.run();
  } catch (const TimeoutError& error) {
    failure = error.what();
    stalled.insert(each.column);
  } catch (const std::exception& error) {
    failure = after_draining(error.what());
  }
  const bool passed = !failure && verdict.why_skipped.empty();
  return {{"check", each.row},
          {"subject", each.column},
          {"status", passed ? "passed" : (failure ? "failed" : "skipped")},
          {"relative_error", passed ? Json(verdict.relative_error) : Json()},
          {"reason", or_null(failure.value_or(verdict.why_skipped))},
          {"fallback_reason", or_null(verdict.fallback_reason)},
          {"latency_us", or_null(verdict.latency_us)},
          {"seconds", watch.elapsed_s()}};
}

/// Adds to `notes` what the cell has no room for.
std::string cell_text(const Json& check, std::set<std::string>& notes) {
  const auto text = [&check](const char* key) { return Column("", key).text(check); };
  if (check["status"] == "failed") {
    notes.insert(fmt::format("FAILED: {}, {}: {}", text("subject"), text("check"), text("reason")));
    return "FAILED";
  }
  if (check["status"] == "skipped") {
    notes.insert("skipped: " + text("reason"));
    return "skipped";
  }
  std::string cell = fmt::format("ok {:.1e}", check["relative_error"].get<double>());
  if (!check["latency_us"].is_null()) cell += fmt::format(", {} us", text("latency_us"));
  if (check["fallback_reason"].is_null()) return cell;
  notes.insert(
      fmt::format("* {} did not run as asked: {}", text("subject"), text("fallback_reason")));
  return cell + "*";
}

void print_suite(const Suite& suite, const Json& checks) {
  std::set<std::string> notes;
  Json rows;
  for (const Json& check : checks) {
    const std::string row = check["check"];
    rows[row].update({{"check", row}, {check["subject"], cell_text(check, notes)}});
  }
  std::vector<Column> columns{Column("check", "check")};
  for (const std::string subject : distinct(checks, "subject"))
    columns.emplace_back(subject, subject);
  fmt::print("The {} on {}, with the worst error against FP32:\n", suite.name,
             describe(suite.devices));
  print_records(rows, columns);
  for (const std::string& note : notes) fmt::print("{}\n", note);
  if (const std::string text = caveat(suite.devices); !text.empty()) fmt::print("{}\n", text);
  fmt::print("\n");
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
    Json checks = Json::array();
    std::set<std::string> stalled;
    // The checks hold the suite's memory, which goes with them.
    for (const Check& each : std::exchange(suite.checks, {})) {
      progress.step(fmt::format("{}: {}", each.column, each.row));
      const Json status = checks.emplace_back(run_check(each, stalled))["status"];
      passed += status == "passed" ? 1 : 0;
      failed += status == "failed" ? 1 : 0;
    }
    progress.clear();
    print_suite(suite, checks);
    reports.push_back(
        {{"name", suite.name}, {"devices", to_json(suite.devices)}, {"checks", checks}});
  }
  fmt::print("{} passed, {} failed, {} skipped\n", passed, failed, total - passed - failed);
  flags.outputs.write_report(first, {{"passed", failed == 0}, {"suites", reports}});
  if (failed > 0) throw std::runtime_error(fmt::format("{} of {} checks failed", failed, total));
}

}  // namespace

void add_selftest(CLI::App& app) {
  CLI::App* verb = app.add_subcommand(
      "selftest", "Check the portable kernel, quantised weights and each parallel strategy here");
  const auto flags = std::make_shared<SelftestFlags>();
  add_device_flag(*verb, flags->device);
  flags->devices.add_to(*verb, /*lists=*/true);
  verb->add_option("--suite", flags->suite, "What to check")
      ->check(CLI::IsMember({"all", "portable", "fp8", "strategies"}))
      ->capture_default_str();
  verb->add_option("--timeout-s", flags->options.timeout_s, "How long a tile waits for its input")
      ->check(positive_seconds())
      ->default_str("2");
  verb->footer(
      "By default it takes all GPUs if there are several, else 2 partitions, else 2 threads.");
  flags->outputs.run(*verb, [flags] { selftest(*flags); });
}

}  // namespace tilepipe::cli
