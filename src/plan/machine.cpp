#include "plan/machine.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "plan/shipped_machines.hpp"
#include "tilepipe/errors.hpp"

namespace tilepipe {
namespace {

constexpr int kFormatVersion = 1;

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

template <typename IsValid>
const nlohmann::json& field(const nlohmann::json& file, const char* key, std::string_view rule,
                            IsValid is_valid) {
  const auto found = file.find(key);
  if (found == file.end() || !is_valid(*found)) {
    throw InvalidArgument(fmt::format("a machine file's {} is {}, but must be {}", key,
                                      found == file.end() ? "missing" : found->dump(), rule));
  }
  return *found;
}

}  // namespace

Machine parse_machine(std::string_view json_text) {
  using nlohmann::json;
  const json file = json::parse(json_text, nullptr, /*allow_exceptions=*/false);
  if (!file.is_object()) throw InvalidArgument("a machine file must hold one JSON object");
  field(file, "format_version", "1", [](const json& value) { return value == kFormatVersion; });

  Machine machine;
  field(file, "name", "text", [](const json& value) {
    return value.is_string();
  }).get_to(machine.name);
  field(file, "sms", "a whole number from 1 to 65535", [](const json& value) {
    return value.is_number_integer() && value > 0 && value < 65536;
  }).get_to(machine.sms);
  for (const auto& [key, member] : kFigures) {
    field(file, key, "a positive number", [](const json& value) {
      return value.is_number() && value > 0;
    }).get_to(machine.*member);
  }
  return machine;
}

Machine machine_for(std::string_view gpu_name, int sms) {
  static const Machine h100 = parse_machine(kH100File);
  static const Machine h200 = parse_machine(kH200File);
  Machine machine = gpu_name.find(h200.name) != std::string_view::npos ? h200 : h100;
  machine.sms = sms;
  return machine;
}

double floor_us(const Machine& machine, const ChainShape& shape) {
  return std::max(fewest_bytes(shape) / (machine.dram_gb_per_s * 1e3),
                  flops(shape) / (machine.peak_tflops * 1e6));
}

}  // namespace tilepipe
