#include "lab.hpp"

#include <cuda_profiler_api.h>

#include <algorithm>
#include <cstdio>
#include <utility>

#include "backend/cuda/runtime.hpp"
#include "backend/gpus.hpp"
#include "counters.hpp"
#include "tilepipe/errors.hpp"

namespace tilepipe::studies {
namespace {

constexpr double kLongLaunchUs = 20e3;

constexpr std::array<std::pair<std::string_view, void (*)(Lab&)>, kTopics.size()> kStudies{{
    {"threads", study_threads},
    {"memory", study_memory},
    {"warps", study_warps},
    {"window", study_window},
    {"ladder", study_ladder},
    {"fusion", study_fusion},
    {"link", study_link},
    {"machine", study_machine},
}};

/// Ends a study that runs under ncu.
struct AllCounted : std::exception {};

cudaDeviceProp select_gpu(Device device) {
  cudaDeviceProp properties{};
  gpu::require(cudaSetDevice(device.gpu), "selecting the GPU");
  gpu::require(cudaGetDeviceProperties(&properties, device.gpu), "describing the GPU");
  return properties;
}

void submit(const Launch& launch, cudaStream_t stream) {
  launch(stream);
  gpu::require(cudaGetLastError(), "launching a study's kernel");
}

void finish() {
  gpu::require(cudaDeviceSynchronize(), "running a study's kernel");
}

}  // namespace

Lab::Lab(const Settings& wanted)
    : settings(wanted), gpu(select_gpu(wanted.device)), timer_(wanted.device) {}

double Lab::run(const Launch& launch) const {
  finish();
  return wall_us([&] {
    submit(launch, nullptr);
    finish();
  });
}

std::vector<double> Lab::compare_us(const std::vector<Launch>& launches) const {
  std::vector<Recording> recordings;
  for (const Launch& launch : launches) {
    // A first run may also load the kernel.
    double best_us = run(launch);
    if (best_us > kLongLaunchUs) best_us = std::min(best_us, run(launch));
    if (best_us > kLongLaunchUs) {
      recordings.emplace_back([best_us](double /*duration_us*/) { return best_us; });
    } else {
      recordings.push_back(
          timer_.record(1, [&launch](cudaStream_t stream, int) { submit(launch, stream); }));
    }
  }
  return compare(recordings, {.rounds = 5, .round_us = 2e3});
}

std::vector<std::vector<double>> Lab::count(const char* what,
                                            const std::vector<std::string>& metrics,
                                            const std::vector<Launch>& launches) {
  if (settings.is_profiled) {
    for (const Launch& launch : launches) run(launch);  // What only a first call does is left out.
    gpu::require(cudaProfilerStart(), "starting the profiler");
    for (const Launch& launch : launches) {
      run(launch);
      mark_end_of_group();
    }
    finish();
    throw AllCounted();
  }
  Counters counters{.why_missing = "--no-counters was given"};
  if (!settings.profiled_command.empty()) {
    std::fprintf(stderr, "Counting with ncu; --no-counters skips this.\n");
    finish();
    counters = read_counters(settings.profiled_command, metrics, launches.size());
  }
  if (counters.groups.empty()) {
    findings.missing.push_back(text("%s: %s", what, counters.why_missing.c_str()));
  }
  return counters.groups;
}

void Lab::check(std::string subject, double error, double limit) {
  findings.checks.push_back({std::move(subject), error, limit});
}

Table& Lab::table(const char* key, std::string title, std::vector<Column> columns) {
  findings.tables.push_back({key, std::move(title), std::move(columns)});
  return findings.tables.back();
}

Execution Lab::execution() const {
  const bool is_hopper = gpu::properties(settings.device.gpu).is_hopper();
  return {.device = settings.device,
          .options = {.kernel = is_hopper ? Kernel::kHopper : Kernel::kPortable}};
}

int Lab::resident_blocks(const void* kernel, int threads) {
  int blocks = 0;
  gpu::require(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, threads, 0),
               "asking for a kernel's occupancy");
  return blocks;
}

double wall_us(const std::function<void()>& work) {
  const Stopwatch watch;
  work();
  return watch.elapsed_us();
}

Findings run(std::string_view name, const Settings& settings) {
  const auto* study = std::find_if(kStudies.begin(), kStudies.end(),
                                   [name](const auto& each) { return each.first == name; });
  if (study == kStudies.end()) throw InvalidArgument("there is no study " + std::string(name));
  Lab lab(settings);
  try {
    study->second(lab);
  } catch (const AllCounted&) {
    return {};
  }
  check();
  return std::move(lab.findings);
}

}  // namespace tilepipe::studies
