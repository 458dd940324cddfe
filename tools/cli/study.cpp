// `tilepipe study`: runs one of the studies in studies/, and prints what it found.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <filesystem>
#include <memory>
#include <span>

#include "backend/gpus.hpp"
#include "studies/studies.hpp"
#include "verbs.hpp"

namespace tilepipe::cli {
namespace {

struct StudyFlags {
  std::string name;
  std::optional<Device> device;
  bool without_counters = false;
  Output* output = nullptr;
  studies::Settings settings;
  Outputs outputs;
};

std::string heading_of(const std::string& key) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 16> kSpellings{
      {{"gb per s", "GB/s"},
       {"gb", "GB"},
       {"mb", "MB"},
       {"kib", "KiB"},
       {"tflops", "TFLOP/s"},
       {"percent", "%"},
       {"mcycles", "Mcycles"},
       {"cublas", "cuBLAS"},
       {"dram", "DRAM"},
       {"l2", "L2"},
       {"l1tex", "L1TEX"},
       {"sm", "SM"},
       {"sms", "SMs"},
       {"l", "L"},
       {"v", "V"},
       {"s", "S"}}};
  std::string heading = ' ' + key + ' ';
  std::replace(heading.begin(), heading.end(), '_', ' ');
  for (const auto& [words, spelling] : kSpellings) {
    const std::size_t place = heading.find(fmt::format(" {} ", words));
    if (place != std::string::npos) heading.replace(place + 1, words.size(), spelling);
  }
  return heading.substr(1, heading.size() - 2);
}

std::string printed_cell(const studies::Cell& cell, int decimals) {
  if (!cell.label.empty()) return cell.label;
  if (std::isnan(cell.number)) return "-";
  return decimals == studies::kScientific ? fmt::format("{:.1e}", cell.number)
                                          : fmt::format("{:.{}f}", cell.number, decimals);
}

void print_study_table(const studies::Table& found) {
  std::vector<std::string> headings;
  for (const studies::Column& column : found.columns) headings.push_back(heading_of(column.key));
  std::vector<Row> rows;
  for (const std::vector<studies::Cell>& row : found.rows) {
    Row& cells = rows.emplace_back();
    for (const studies::Cell& cell : row) {
      cells.push_back(printed_cell(cell, found.columns[cells.size()].decimals));
    }
  }
  fmt::print("{}\n\n", found.title);
  print_rows(rows, headings);
  for (const std::string& sentence : found.meaning) fmt::print("\n{}", sentence);
  fmt::print("{}\n", found.meaning.empty() ? "" : "\n");
}

Json study_table_json(const studies::Table& table) {
  Json rows = Json::array();
  for (const std::vector<studies::Cell>& cells : table.rows) {
    Json& row = rows.emplace_back();
    for (std::size_t index = 0; index < cells.size(); ++index) {
      const studies::Cell& cell = cells[index];
      Json& field = row[table.columns[index].key];
      if (!cell.label.empty()) {
        field = cell.label;
      } else if (cell.number == std::trunc(cell.number) && std::abs(cell.number) < 1e15) {
        field = static_cast<std::int64_t>(cell.number);
      } else {
        field = cell.number;
      }
    }
  }
  return {{"title", table.title}, {"rows", rows}, {"meaning", table.meaning}};
}

Json study_json(const std::string& name, const studies::Findings& findings, bool passed) {
  Json report{{"study", name}, {"passed", passed}, {"missing", findings.missing}};
  for (const studies::Table& table : findings.tables) {
    report["tables"][table.key] = study_table_json(table);
  }
  for (const studies::Check& check : findings.checks) {
    report["checks"].push_back({{"subject", check.subject},
                                {"error", check.error},
                                {"limit", check.limit},
                                {"passed", check.passed()}});
  }
  if (passed && !findings.machine_file.empty()) {
    report["machine"] = Json::parse(findings.machine_file);
  }
  return report;
}

/// Returns how many failed.
int print_study_checks(const studies::Findings& findings) {
  int failed = 0;
  for (const studies::Check& check : findings.checks) {
    if (check.passed()) continue;
    fmt::print("WRONG: {}: the error is {:g}, and the limit {:g}\n", check.subject, check.error,
               check.limit);
    ++failed;
  }
  for (const std::string& gap : findings.missing) fmt::print("Missing: {}\n", gap);
  if (failed == 0) fmt::print("All {} results match their references.\n", findings.checks.size());
  return failed;
}

void run_study(StudyFlags& flags) {
  studies::Settings& settings = flags.settings;
  const bool is_machine = flags.name == "machine";
  if (!is_machine && (flags.output->path || !settings.base_machine.empty())) {
    throw InvalidArgument("--output and --base belong to the study `machine`");
  }
  if (flags.device == Device::cpu())
    throw InvalidArgument("--device is cpu, but a study needs a GPU");
  settings.device = require_gpu("study " + flags.name, flags.device.value_or(Device::cuda()).gpu);
  if (!flags.without_counters) {
    settings.profiled_command = {std::filesystem::read_symlink("/proc/self/exe"), "study",
                                 flags.name, "--device=" + device_name(settings.device),
                                 "--profiled"};
  }

  studies::Findings findings;
  if constexpr (TILEPIPE_HAS_CUDA) findings = studies::run(flags.name, settings);
  if (settings.is_profiled) return;
  fmt::print("{} on {}\n\n", flags.name, gpu::properties(settings.device.gpu).name);
  for (const studies::Table& table : findings.tables) print_study_table(table);
  const int failed = print_study_checks(findings);
  flags.outputs.write_report(settings.device, study_json(flags.name, findings, failed == 0));
  if (failed > 0) {
    throw DeviceError(fmt::format("{} of {} results are wrong", failed, findings.checks.size()));
  }
  if (is_machine) {
    flags.output->write(findings.machine_file);
    fmt::print("Wrote {}. Name it in --machine or in TILEPIPE_MACHINE to use it.\n",
               *flags.output->path);
  }
}

}  // namespace

void add_study(CLI::App& app) {
  const auto flags = std::make_shared<StudyFlags>();
  CLI::App* verb = app.add_subcommand("study", "Measure what makes a GPU kernel fast");
  std::vector<std::string> names;
  std::string summaries = "Studies:";
  for (const studies::Topic& topic : studies::kTopics) {
    names.emplace_back(topic.name);
    summaries += fmt::format("\n  {:<9}{}", topic.name, topic.summary);
  }
  verb->footer(summaries);
  verb->add_option("name", flags->name, "The study")
      ->required()
      ->check(CLI::IsMember(names))
      ->each([flags](const std::string& name) {
        if (name == "machine" && !flags->output->path)
          flags->output->path = "measured-machine.json";
      });
  add_device_flag(*verb, flags->device)->description("auto, cuda, cuda:N or N");
  verb->add_flag("--no-counters", flags->without_counters, "Do not run ncu");
  flags->output = &flags->outputs.add(*verb, "--output",
                                      "For machine: the file, by default measured-machine.json");
  verb->add_option("--base", flags->settings.base_machine,
                   "For machine: the shipped machine or file that gives the other fields");
  // A study passes this to itself, under ncu.
  verb->add_flag("--profiled", flags->settings.is_profiled)->group("");
  flags->outputs.run(*verb, [flags] { run_study(*flags); });
}

}  // namespace tilepipe::cli
