// Predicts each strategy's latency for a problem on a machine.
#pragma once

#include <array>

#include "sim/call.hpp"

namespace tilepipe::sim {

inline constexpr int kMostDevices = 72;
inline constexpr std::array kStrategies{Strategy::kPipeline, Strategy::kMicroBatch,
                                        Strategy::kTensor, Strategy::kTensorPipelined,
                                        Strategy::kHybrid};

/// Where x and y lie.
enum class Tensors : std::uint8_t {
  kUsual,  ///< As published comparisons have it: kFirst for the two pipelines, or else kEvery.
  kFirst,  ///< On the first device, as for one process.
  kEvery,  ///< On every GPU, as for a group of ranks.
};

struct Scenario {
  Conditions conditions;
  ChainShape shape;
  Tensors tensors = Tensors::kUsual;
};

struct Prediction {
  Strategy strategy = Strategy::kPipeline;
  bool is_group = false;
  int micro_batches = 1;  ///< The best count.
  CallTimes times = {};
};

/// Throws InvalidArgument for a scenario that the machine cannot hold, or that is too large.
void validate(const Scenario& scenario);

class Comparison {
 public:
  /// It validates the scenario.
  explicit Comparison(const Scenario& scenario);

  Prediction predict(Strategy strategy);
  /// kMicroBatch if a device multiplied nothing while it sends, as the paper's figures suggest.
  Prediction predict_serial_copies();
  Timeline timeline_of(const Prediction& prediction);

  /// The whole problem on one whole GPU of the machine.
  [[nodiscard]] double one_gpu_us() const;
  [[nodiscard]] double one_gpu_library_us() const;

 private:
  Prediction predict_with(Strategy strategy, void (*change)(ParallelPlan&));
  [[nodiscard]] Topology topology_for(Strategy strategy) const;
  [[nodiscard]] double alone_us(Strategy strategy) const;

  Scenario scenario_;
  Simulator simulator_;
};

}  // namespace tilepipe::sim
