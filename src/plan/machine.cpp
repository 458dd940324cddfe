#include "plan/machine.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <functional>
#include <nlohmann/json.hpp>

#include "plan/shipped_machines.hpp"
#include "tilepipe/errors.hpp"

namespace tilepipe {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Machine, sms, dram_gb_per_s, peak_tflops, l2_gb_per_s, sm_tflops,
                                   sm_load_gb_per_s, sm_store_gb_per_s, power_tflops,
                                   power_l2_gb_per_s, power_dram_gb_per_s, launch_us, signal_us,
                                   load_us, task_us, slot_us, block_us, finish_spread, split_us,
                                   overlap_loss)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Interconnect, gpus, store_gb_per_s, copy_gb_per_s, latency_us,
                                   fence_us, event_us, ring_gb_per_s, ring_hop_us, switch_gb_per_s,
                                   switch_us)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(PlanFit, band_tokens, streamed_tokens, dram_bound_tokens,
                                   mixed_tokens, staggered_tokens, window_kib, waiting_window_kib,
                                   finisher_lead)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(LoopFit, block_us, width_us, piece_us, hand_over_us, slot_kib,
                                   waiting_tokens, stagger_slots)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(PortableFit, block_16x128_us, block_64x128_us, block_128x128_us,
                                   block_128x256_us, task_us, hand_over_us, sm_dram_gb_per_s,
                                   partial_gb_per_s, prefetch_kib, large_l2_sms)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(LibraryFit, launch_us, tflops, sharpness, pass_us, pass_gb_per_s)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(DecodeFit, step_us, warp_step_us, warpgroup_step_us,
                                   shared_port_us, input_kib_us, task_us, token_us, flag_us,
                                   block_us, sm_dram_gb_per_s, prefetch_share, wave_overlap,
                                   idle_loss, cluster_loss, blend_us, window_kib,
                                   waiting_window_kib, l2_gb_per_s, expert_layer_tokens)

namespace {

using Json = nlohmann::json;

constexpr int kFormatVersion = 1;
constexpr std::size_t kLargestMachineFile = 1 << 20;
constexpr const char* kMachineVariable = "TILEPIPE_MACHINE";

/// Calls `visit` with the name and the figures of each object that a machine file may hold.
void for_each_section(auto& machine, const auto& visit) {
  visit("planning", machine.planning);
  visit("portable", machine.portable);
  visit("decode", machine.decode);
  visit("cublaslt", machine.cublaslt);
  for (const MainLoop loop : kMainLoops)
    visit(traits(loop).name, machine.main_loops[static_cast<int>(loop)]);
  if (machine.links) visit("links", *machine.links);
}

/// `prefix` leads the field's name in the message.
const Json& checked_field(const Json& object, std::string_view prefix, const std::string& key,
                          std::string_view rule, const auto& is_valid) {
  const auto found = object.find(key);
  if (found != object.end() && is_valid(*found)) return *found;
  // Printing a list or an object would recurse as deeply as it nests.
  const std::string value = found == object.end()    ? "missing"
                            : found->is_structured() ? fmt::format("an {}", found->type_name())
                                                     : found->dump();
  throw InvalidArgument(
      fmt::format("a machine file's {}{} is {}, but must be {}", prefix, key, value, rule));
}

template <typename Figures>
void read_figures(const Json& object, std::string_view prefix, Figures& figures) {
  constexpr bool kNeedsAll =
      std::is_same_v<Figures, Machine> || std::is_same_v<Figures, Interconnect>;
  constexpr bool kTakesZero = std::is_same_v<Figures, LoopFit>;
  Json values = figures;
  for (const auto& [key, value] : values.items()) {
    if (!kNeedsAll && !object.contains(key)) continue;
    // Far outside these ranges, rounding would stop the cost model's clock.
    const bool is_count = value.is_number_integer();
    const double least = kTakesZero ? 0 : is_count ? 1 : 1e-4;
    const int most = is_count ? 65535 : 10'000'000;
    const std::string rule =
        fmt::format("a {}number from {:g} to {}", is_count ? "whole " : "", least, most);
    value = checked_field(object, prefix, key, rule, [&](const Json& given) {
      return (is_count ? given.is_number_integer() : given.is_number()) && given >= least &&
             given <= most;
    });
  }
  values.get_to(figures);
}

Json parse_machine_json(std::string_view text) {
  try {
    return Json::parse(text);
  } catch (const Json::exception& error) {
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

/// The file's figures replace those of `machine`.
Machine parse_machine_over(Machine machine, std::string_view json_text) {
  const Json whole = parse_machine_json(json_text);
  const Json& file =
      whole.contains("study") && whole.contains("machine") ? whole["machine"] : whole;
  if (!file.is_object()) throw InvalidArgument("a machine file must hold one JSON object");
  checked_field(file, "", "format_version", "1",
                [](const Json& value) { return value == kFormatVersion; });
  machine.name = checked_field(file, "", "name", "text", std::mem_fn(&Json::is_string));
  read_figures(file, "", machine);
  if (file.contains("links")) machine.links.emplace();
  for_each_section(machine, [&](const std::string& name, auto& figures) {
    if (!file.contains(name)) return;
    read_figures(checked_field(file, "", name, "an object", std::mem_fn(&Json::is_object)),
                 name + ".", figures);
  });
  return machine;
}

}  // namespace

Machine parse_machine(std::string_view json_text) {
  static_assert(kMachineFiles.front().name == "h100");
  static const Machine h100 = parse_machine_over({}, kMachineFiles.front().text);
  return parse_machine_over(h100, json_text);
}

std::string machine_text(const Machine& machine, const MachineSources& sources,
                         const std::string& other_source) {
  Json file = machine;
  for_each_section(machine, [&](const char* name, const auto& figures) { file[name] = figures; });
  const Json flat = file.flatten();
  for (const auto& item : flat.items()) {
    std::string key = item.key().substr(1);
    std::ranges::replace(key, '/', '.');
    file["sources"][key] = sources.contains(key) ? sources.at(key) : other_source;
  }
  file.update({{"format_version", kFormatVersion}, {"name", machine.name}});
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

const Machine& machine_for(std::string_view gpu_name) {
  if (chosen_machine()) return *chosen_machine();
  static const std::optional<Machine> named = machine_in_variable();
  if (named) return *named;
  static const Machine h100 = find_shipped_machine("h100").value();
  static const Machine h200 = find_shipped_machine("h200").value();
  return gpu_name.find(h200.name) != std::string_view::npos ? h200 : h100;
}

double peak_tflops(const Machine& machine, MainLoop main_loop) {
  return machine.peak_tflops * kElementBytes / traits(main_loop).activation_bytes();
}

}  // namespace tilepipe
