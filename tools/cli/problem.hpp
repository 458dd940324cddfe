// The flags that name a problem and say how it runs. Every verb shares them.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "device_set.hpp"
#include "model.hpp"
#include "tilepipe/options.hpp"

namespace tilepipe::cli {

struct Problem {
  std::vector<Model> models;         ///< Never empty. Each stands once for each precision.
  std::vector<std::int64_t> tokens;  ///< Never empty.
  DType dtype = DType::kBFloat16;
  /// Where the tensors of a call lie.
  Device device = {};
  /// Why the CPU was chosen, if --device left the choice open and no GPU can be used.
  std::optional<std::string> why_cpu = std::nullopt;
  Options options;
  /// Those that --precision named, each with `dtype`.
  std::vector<WeightFormat> precisions = {};
  /// Empty unless several devices were named.
  std::vector<DeviceSet> device_sets = {};
  /// Other than 2, each model is a chain of equal layers.
  int layers = 2;

  /// Calls `visit` for every model at every token count, and shows the progress.
  void for_each_cell(const std::function<void(const Model&, std::int64_t)>& visit) const;
  /// The options, changed so that a kernel with tasks runs, even where tuning chose cuBLASLt.
  [[nodiscard]] Options on_own_kernel() const;
  /// The SMs that a call may use, of a member of the first set if there is one. On the CPU, only
  /// the threads that had a task count.
  [[nodiscard]] int usable_workers(int member = 0) const;
  [[nodiscard]] bool has_quantized_weights() const;
  [[nodiscard]] const char* worker_noun() const { return device.is_cpu() ? "thread" : "SM"; }
  /// "cuda:0 (NVIDIA H100)", "cpu", or "cpu, because there is no GPU: <why>".
  [[nodiscard]] std::string describe_device() const;
};

/// What differs between the verbs.
struct ProblemDefaults {
  /// Presets for when no model is named. If there are none, the user must name one.
  std::vector<std::string> models = {};
  std::vector<std::int64_t> tokens = {128};
  /// Lets --model, --tokens, --precision and --partitions take several values.
  bool lists = false;
  /// False leaves out the flags that say how it runs, and looks for no GPU.
  bool runs = true;
  /// Adds --devices, --partitions and --layers.
  bool parallel = false;
  /// Replaces the default models and token counts where the devices call for others.
  void (*adapt)(Problem&) = nullptr;
};

class ProblemFlags {
 public:
  /// The object must outlive the parsing.
  void add_to(CLI::App& verb, const ProblemDefaults& defaults);

  /// Call it once the flags are parsed. Throws InvalidArgument for values that name no problem.
  [[nodiscard]] Problem resolve() const;

 private:
  void add_model_flags(CLI::App& verb);
  void add_execution_flags(CLI::App& verb);
  [[nodiscard]] std::vector<Model> resolve_models() const;
  void resolve_precisions(Problem& problem) const;
  void resolve_devices(Problem& problem) const;

  const CLI::App* verb_ = nullptr;
  ProblemDefaults values_;
  checkpoint::BlockShape block_;
  std::vector<std::int64_t> span_;
  std::optional<DType> dtype_;
  std::vector<std::string> precisions_;
  std::optional<Device> device_;
  DeviceFlags devices_;
  int layers_ = 2;
  Options options_;
};

}  // namespace tilepipe::cli
