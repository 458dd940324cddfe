#include "measure/timing.hpp"

#include <algorithm>

#include "backend/cuda/graph_timer.hpp"

namespace tilepipe {
namespace {

/// The fewest samples whose median ignores an outlier.
constexpr int kFewestRounds = 3;

Recording record_on_cpu(int weight_sets, const TimedCall& call) {
  Recording recording = [weight_sets, call](double duration_us) {
    const Stopwatch watch;
    double calls = 0;
    do {
      for (int set = 0; set < weight_sets; ++set) call(nullptr, set);
      calls += weight_sets;
    } while (watch.elapsed_us() < duration_us);
    return watch.elapsed_us() / calls;
  };
  recording(0);
  return recording;
}

double median(std::vector<double> samples) {
  std::sort(samples.begin(), samples.end());
  return (samples[(samples.size() - 1) / 2] + samples[samples.size() / 2]) / 2;
}

}  // namespace

Timer::Timer(Device device, [[maybe_unused]] bool in_lockstep) {
  if (!device.is_cpu()) graphs_ = gpu::make_graph_timer(device.gpu, in_lockstep);
}

Recording Timer::record(int weight_sets, const TimedCall& call) const {
  if (graphs_) return gpu::record_graph(graphs_, weight_sets, call);
  return record_on_cpu(weight_sets, call);
}

std::vector<double> compare(std::span<const Recording> recordings, const Effort& effort) {
  const Stopwatch watch;
  std::vector<std::vector<double>> samples(recordings.size());
  for (int round = 0; round < std::max(effort.rounds, 1); ++round) {
    if (round >= kFewestRounds && watch.elapsed_s() > effort.limit_s) break;
    for (std::size_t step = 0; step < recordings.size(); ++step) {
      const std::size_t index = (round + step) % recordings.size();
      samples[index].push_back(recordings[index](effort.round_us));
    }
  }
  std::vector<double> medians(recordings.size());
  std::transform(samples.begin(), samples.end(), medians.begin(), median);
  return medians;
}

double time_us(Device device, int weight_sets, const TimedCall& call, const Effort& effort) {
  const Recording recording = Timer(device).record(weight_sets, call);
  return compare({&recording, 1}, effort).front();
}

}  // namespace tilepipe
