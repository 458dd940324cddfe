#include "plan/machine.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <functional>
#include <nlohmann/json.hpp>

#include "plan/shipped_machines.hpp"
#include "tilepipe/errors.hpp"

namespace tilepipe {
namespace {

constexpr int kFormatVersion = 1;
constexpr std::size_t kLargestMachineFile = 1 << 20;
constexpr const char* kMachineVariable = "TILEPIPE_MACHINE";

constexpr std::array<std::pair<const char*, double Machine::*>, 18> kFigures{{
    {"dram_gb_per_s", &Machine::dram_gb_per_s},
    {"peak_tflops", &Machine::peak_tflops},
    {"l2_gb_per_s", &Machine::l2_gb_per_s},
    {"sm_tflops", &Machine::sm_tflops},
    {"sm_load_gb_per_s", &Machine::sm_load_gb_per_s},
    {"sm_store_gb_per_s", &Machine::sm_store_gb_per_s},
    {"power_tflops", &Machine::power_tflops},
    {"power_l2_gb_per_s", &Machine::power_l2_gb_per_s},
    {"power_dram_gb_per_s", &Machine::power_dram_gb_per_s},
    {"launch_us", &Machine::launch_us},
    {"signal_us", &Machine::signal_us},
    {"load_us", &Machine::load_us},
    {"task_us", &Machine::task_us},
    {"slot_us", &Machine::slot_us},
    {"block_us", &Machine::block_us},
    {"finish_spread", &Machine::finish_spread},
    {"split_us", &Machine::split_us},
    {"overlap_loss", &Machine::overlap_loss},
}};

constexpr std::array<std::pair<const char*, double Interconnect::*>, 9> kLinkFigures{{
    {"store_gb_per_s", &Interconnect::store_gb_per_s},
    {"copy_gb_per_s", &Interconnect::copy_gb_per_s},
    {"latency_us", &Interconnect::latency_us},
    {"fence_us", &Interconnect::fence_us},
    {"event_us", &Interconnect::event_us},
    {"ring_gb_per_s", &Interconnect::ring_gb_per_s},
    {"ring_hop_us", &Interconnect::ring_hop_us},
    {"switch_gb_per_s", &Interconnect::switch_gb_per_s},
    {"switch_us", &Interconnect::switch_us},
}};

/// One object of a machine file. `prefix` leads the names of its fields in messages.
struct MachineSection {
  const nlohmann::json& object;
  std::string_view prefix;

  template <typename IsValid>
  const nlohmann::json& field(const char* key, std::string_view rule, IsValid is_valid) const {
    const auto found = object.find(key);
    if (found != object.end() && is_valid(*found)) return *found;
    // Printing a list or an object would recurse as deeply as it nests.
    const std::string value = found == object.end()    ? "missing"
                              : found->is_structured() ? fmt::format("an {}", found->type_name())
                                                       : found->dump();
    throw InvalidArgument(
        fmt::format("a machine file's {}{} is {}, but must be {}", prefix, key, value, rule));
  }

  int count(const char* key) const {
    return field(key, "a whole number from 1 to 65535", [](const nlohmann::json& value) {
      return value.is_number_integer() && value > 0 && value < 65536;
    });
  }

  double figure(const char* key) const {
    // Far outside this range, rounding would stop the cost model's clock.
    return field(key, "a number from 0.0001 to 10000000", [](const nlohmann::json& value) {
      return value.is_number() && value >= 1e-4 && value <= 1e7;
    });
  }
};

Interconnect parse_interconnect(const MachineSection& section) {
  Interconnect links{.gpus = section.count("gpus")};
  for (const auto& [key, member] : kLinkFigures) links.*member = section.figure(key);
  return links;
}

nlohmann::json parse_machine_json(std::string_view text) {
  try {
    return nlohmann::json::parse(text);
  } catch (const nlohmann::json::exception& error) {
    // The bytes that the parser quotes need not be text.
    const std::string_view message = error.what();
    const std::string_view cause = message.substr(0, message.find("; last read"));
    throw InvalidArgument(fmt::format("a machine file must hold one JSON object: {}",
                                      cause.substr(cause.find(' ') + 1)));
  }
}

std::optional<Machine> machine_in_variable() {
  const char* name = std::getenv(kMachineVariable);  // NOLINT(concurrency-mt-unsafe)
  if (name == nullptr || *name == '\0') return std::nullopt;
  return load_machine(name, kMachineVariable);
}

std::optional<Machine>& chosen_machine() {
  static std::optional<Machine> machine;
  return machine;
}

Machine describing(std::string_view gpu_name) {
  if (chosen_machine()) return *chosen_machine();
  static const std::optional<Machine> named = machine_in_variable();
  if (named) return *named;
  static const Machine h100 = find_shipped_machine("h100").value();
  static const Machine h200 = find_shipped_machine("h200").value();
  return gpu_name.find(h200.name) != std::string_view::npos ? h200 : h100;
}

}  // namespace

Machine parse_machine(std::string_view json_text) {
  using nlohmann::json;
  const json whole = parse_machine_json(json_text);
  const json& file =
      whole.contains("study") && whole.contains("machine") ? whole["machine"] : whole;
  if (!file.is_object()) throw InvalidArgument("a machine file must hold one JSON object");
  const MachineSection top{file, ""};
  top.field("format_version", "1", [](const json& value) { return value == kFormatVersion; });

  Machine machine;
  machine.name = top.field("name", "text", std::mem_fn(&json::is_string));
  machine.sms = top.count("sms");
  for (const auto& [key, member] : kFigures) machine.*member = top.figure(key);
  if (file.contains("links")) {
    machine.links = parse_interconnect(
        {top.field("links", "an object", std::mem_fn(&json::is_object)), "links."});
  }
  return machine;
}

std::string machine_text(const Machine& machine, const MachineSources& sources,
                         const std::string& other_source) {
  nlohmann::json file{{"format_version", kFormatVersion}, {"name", machine.name}};
  const auto put = [&](nlohmann::json& section, const std::string& prefix, const char* key,
                       auto figure) {
    section[key] = figure;
    const auto source = sources.find(prefix + key);
    file["sources"][prefix + key] = source == sources.end() ? other_source : source->second;
  };
  put(file, "", "sms", machine.sms);
  for (const auto& [key, member] : kFigures) put(file, "", key, machine.*member);
  if (const std::optional<Interconnect>& links = machine.links) {
    put(file["links"], "links.", "gpus", links->gpus);
    for (const auto& [key, member] : kLinkFigures)
      put(file["links"], "links.", key, *links.*member);
  }
  return file.dump(2) + '\n';
}

std::vector<std::string_view> shipped_machine_names() {
  std::vector<std::string_view> names(kMachineFiles.size());
  std::ranges::transform(kMachineFiles, names.begin(), &MachineFile::name);
  return names;
}

std::optional<Machine> find_shipped_machine(std::string_view name) {
  for (const MachineFile& file : kMachineFiles) {
    if (file.name == name) return parse_machine(file.text);
  }
  return std::nullopt;
}

Machine load_machine(const std::string& name, std::string_view setting) {
  if (const std::optional<Machine> shipped = find_shipped_machine(name)) return *shipped;
  if (std::error_code ignored; !std::filesystem::exists(name, ignored)) {
    throw InvalidArgument(fmt::format("{} '{}' is neither a file nor one of {}", setting, name,
                                      fmt::join(shipped_machine_names(), ", ")));
  }
  std::string text(kLargestMachineFile, '\0');
  std::ifstream file(name);
  text.resize(file.read(text.data(), std::ssize(text)).gcount());
  try {
    if (!file.is_open() || file.bad()) throw InvalidArgument("it cannot be read");
    return parse_machine(text);
  } catch (const InvalidArgument& error) {
    throw InvalidArgument(fmt::format("{} {}: {}", setting, name, error.what()));
  }
}

void plan_for(const Machine& machine) {
  chosen_machine() = machine;
}

Machine machine_for(std::string_view gpu_name, int sms) {
  Machine machine = describing(gpu_name);
  machine.sms = sms;
  return machine;
}

double peak_tflops(const Machine& machine, Precision precision) {
  return machine.peak_tflops * (precision == Precision::kFp8 ? 2 : 1);
}

double floor_us(const Machine& machine, const ChainShape& shape) {
  return std::max(fewest_bytes(shape) / (machine.dram_gb_per_s * 1e3),
                  flops(shape) / (peak_tflops(machine, shape.precision()) * 1e6));
}

}  // namespace tilepipe
