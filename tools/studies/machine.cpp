// `machine`: measures the rates in a machine file, and tries the file on blocks that it has not
// seen. The other fields come from a fit to many plans, which no one probe isolates: they are kept.
#include "plan/machine.hpp"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <thread>

#include "backend/gpus.hpp"
#include "lab.hpp"
#include "measure/harness.hpp"
#include "plan/cost_model.hpp"
#include "plan/planner.hpp"
#include "probes.hpp"

namespace tilepipe::studies {
namespace {

/// The clock sinks as a load goes on, so the power limit is matched and tried under loads of one
/// length: nine rounds of two plans, about a quarter of a second.
constexpr double kRoundUs = 15e3;

Harness harness_for(const Lab& lab, const ChainShape& shape) {
  return Harness(random_operation(lab.settings.device, {.shape = shape}));
}

/// Lists the candidate's error among the study's checks.
Recording checked(Lab& lab, const Candidate& candidate, const Options& options,
                  const ChainShape& shape) {
  const Measurement result = candidate.verify();
  lab.check(text("%s at %ld tokens", std::string(name(options.kernel)).c_str(), shape.tokens),
            result.error, result.error_limit);
  return candidate.replay;
}

ChainShape plain_block(std::int64_t tokens, std::int64_t width) {
  return mlp_shape(tokens, width, width, Activation::kIdentity, /*gated=*/false);
}

double predicted_us(const Machine& machine, const ChainShape& shape, const Plan& plan) {
  return predict_us(kHopperSpec, machine, {shape}, plan, 0, shape.layer_count);
}

/// The best of a few short bursts of cuBLASLt, each after a rest.
double burst_tflops(Lab& lab) {
  const ChainShape shape = plain_block(4096, 8192);
  const Options options{.kernel = Kernel::kCublasLt};
  const Recording recording = checked(lab, harness_for(lab, shape).record(options), options, shape);
  double best_us = recording(0);
  for (int burst = 0; burst < 5; ++burst) {
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    best_us = std::min(best_us, recording(0));
  }
  return tflops(flops(shape), best_us);
}

/// The library's kernel on two SMs, with the rest of the GPU idle.
double one_sm_tflops(Lab& lab) {
  const ChainShape shape = plain_block(256, 4096);
  Options options = lab.execution().options;
  options.max_sms = 2;
  const Recording recording = checked(lab, harness_for(lab, shape).record(options), options, shape);
  return tflops(flops(shape), recording(10e3)) / 2;
}

/// The value for which the cost model predicts what a large block takes.
double power_limited_tflops(Lab& lab, Machine machine) {
  const ChainShape shape = plain_block(4096, 8192);
  const Plan plan = choose_plan(shape, {kHopperSpec, machine, machine.sms});
  const Options options = lab.execution().options;
  const Recording recording =
      checked(lab, harness_for(lab, shape).record_choice(options, plan), options, shape);
  const double measured_us = compare({&recording, 1}, {.round_us = 2 * kRoundUs}).front();
  double low = machine.peak_tflops / 4;
  double high = machine.peak_tflops * 2;
  while (high - low > 0.1) {
    machine.power_tflops = (low + high) / 2;
    (predicted_us(machine, shape, plan) > measured_us ? low : high) = machine.power_tflops;
  }
  return low;
}

std::string closest_node(const std::string& gpu_name) {
  if (gpu_name.find("B200") != std::string::npos) return "b200-nvswitch";
  return gpu_name.find("H200") != std::string::npos ? "h200-nvswitch" : "h100-nvswitch";
}

void try_on_blocks(Lab& lab, Machine base, const Machine& measured) {
  base.sms = measured.sms;
  Table& table = lab.table(
      "trial", "Llama 3 8B's block with the plan from each file, as predicted and as timed",
      {{"tokens"}, {"base_predicted_us", 1}, {"base_us", 1}, {"predicted_us", 1}, {"time_us", 1}});
  const Options options = lab.execution().options;
  double base_miss = 0;
  double miss = 0;
  double log_ratio = 0;
  const std::vector<int> counts{16, 128, 256, 777, 4096};
  for (const int tokens : counts) {
    const ChainShape shape = mlp_shape(tokens, 4096, 14336, Activation::kSilu, /*gated=*/true);
    const Plan base_plan = choose_plan(shape, {kHopperSpec, base, base.sms});
    const Plan plan = choose_plan(shape, {kHopperSpec, measured, measured.sms});
    Harness harness = harness_for(lab, shape);
    const std::vector<Recording> both{
        checked(lab, harness.record_choice(options, base_plan), options, shape),
        checked(lab, harness.record_choice(options, plan), options, shape)};
    const std::vector<double> times_us = compare(both, {.round_us = kRoundUs});
    const double base_predicted_us = predicted_us(base, shape, base_plan);
    const double new_predicted_us = predicted_us(measured, shape, plan);
    table.add({tokens, base_predicted_us, times_us[0], new_predicted_us, times_us[1]});
    base_miss = std::max(base_miss, std::abs(base_predicted_us / times_us[0] - 1));
    miss = std::max(miss, std::abs(new_predicted_us / times_us[1] - 1));
    log_ratio += std::log(times_us[1] / times_us[0]) / static_cast<double>(counts.size());
  }
  table.say("The new file's predictions are within %.0f%%, and the base's within %.0f%%.",
            100 * miss, 100 * base_miss);
  table.say("Its plans take %.3f times as long as the base's, in the geometric mean.",
            std::exp(log_ratio));
}

}  // namespace

void study_machine(Lab& lab) {
  const gpu::Properties& card = gpu::properties(lab.settings.device.gpu);
  const std::string& wanted = lab.settings.base_machine;
  const Machine base = load_machine(wanted.empty() ? closest_node(card.name) : wanted, "--base");
  Machine machine = base;
  machine.name = card.name;
  machine.sms = card.sms;

  Table& table = lab.table("figures", "Measured fields, beside those of " + base.name,
                           {{"field"}, {"measured", 2}, {"base", 2}, {"method"}});
  table.add({"sms", machine.sms, base.sms, "asked of the driver"});
  MachineSources sources{{"sms", "measured: asked of the driver"}};
  const auto set = [&](const char* key, double Machine::*field, double value, const char* method) {
    machine.*field = std::round(value * 100) / 100;
    table.add({key, machine.*field, base.*field, method});
    sources[key] = text("measured: %s", method);
  };
  set("dram_gb_per_s", &Machine::dram_gb_per_s, read_gb_per_s(lab, Level::kDram),
      "all SMs read far more than L2 holds");
  set("l2_gb_per_s", &Machine::l2_gb_per_s, read_gb_per_s(lab, Level::kL2),
      "all SMs read what L2 holds");

  set("peak_tflops", &Machine::peak_tflops, burst_tflops(lab),
      "the best burst of cuBLASLt in BF16");
  // The other figures describe the Hopper kernel, to which the cost model is fitted.
  if (card.is_hopper()) {
    set("sm_tflops", &Machine::sm_tflops, one_sm_tflops(lab), "the library's kernel on two SMs");
    set("power_tflops", &Machine::power_tflops, power_limited_tflops(lab, machine),
        "the cost model, matched to a large block");
    try_on_blocks(lab, base, machine);
  } else {
    lab.findings.missing.emplace_back(
        "sm_tflops, power_tflops and the trial on blocks: they need a Hopper GPU");
  }
  table.say("Every other field%s is inherited from %s, and `sources` in the file says so.",
            base.links ? ", and the links between GPUs," : "", base.name.c_str());
  table.say("Blocks are bound by DRAM below about %.0f tokens, and by arithmetic above.",
            machine.peak_tflops * 1e3 / machine.dram_gb_per_s);
  lab.findings.machine_file = machine_text(machine, sources, "inherited from " + base.name);
}

}  // namespace tilepipe::studies
