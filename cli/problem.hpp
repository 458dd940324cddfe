// The flags that name a problem and say how it runs. Every verb shares them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/block_shape.hpp"
#include "tilepipe/options.hpp"
#include "tilepipe/types.hpp"
#include "weight_format.hpp"

namespace CLI {  // NOLINT(readability-identifier-naming)
class App;
class Option;
}  // namespace CLI

namespace tilepipe::cli {

struct Model {
  std::string name;  ///< The preset, the folder as it was given, or "<hidden>x<intermediate>".
  checkpoint::BlockShape block;
  std::optional<std::filesystem::path> folder = std::nullopt;
  /// Of its random weights. A checkpoint's own may differ.
  WeightFormat weights = {};

  [[nodiscard]] bool has_experts() const { return block.experts > 0; }
};

struct Problem {
  std::vector<Model> models;         ///< Never empty. Each stands once for each precision.
  std::vector<std::int64_t> tokens;  ///< Never empty.
  DType dtype = DType::kBFloat16;
  Device device;
  /// Why the CPU was chosen, if --device left the choice open and no GPU can be used.
  std::optional<std::string> why_cpu = std::nullopt;
  Options options;
  /// Those that --precision named, each with `dtype`.
  std::vector<WeightFormat> precisions = {};

  /// Takes each of these in each precision.
  void set_models(const std::vector<Model>& named);
};

/// What differs between the verbs.
struct ProblemDefaults {
  /// Presets for when no model is named. If there are none, the user must name one.
  std::vector<std::string> models = {};
  std::vector<std::int64_t> tokens = {128};
  /// Lets --model, --tokens and --precision take several values.
  bool lists = false;
  /// False leaves out the flags that say how it runs, and looks for no GPU.
  bool runs = true;
};

class ProblemFlags {
 public:
  /// The object must outlive the parsing.
  void add_to(CLI::App& verb, ProblemDefaults defaults);

  /// Call it once the flags are parsed. Throws InvalidArgument for values that name no problem.
  [[nodiscard]] Problem resolve() const;

 private:
  void add_model_flags(CLI::App& verb, bool lists);
  void add_execution_flags(CLI::App& verb, bool lists);
  [[nodiscard]] std::vector<Model> resolve_models() const;
  void resolve_precisions(Problem& problem) const;

  std::vector<std::string> models_;
  checkpoint::BlockShape block_;
  std::string activation_;
  std::vector<std::int64_t> tokens_;
  std::optional<std::string> dtype_;
  std::vector<std::string> precisions_;
  std::optional<Device> device_;
  std::string scheduler_ = "auto";
  std::string kernel_ = "auto";
  Options options_;
};

/// "cpu", "cuda", "cuda:N" or "N". The GPU need not exist.
Device parse_device(std::string_view text);
/// Adds --device. `device` stays empty for "auto", and must outlive the parsing.
CLI::Option* add_device_flag(CLI::App& verb, std::optional<Device>& device);
/// What --device stands for. Throws if that is a GPU which cannot be used.
Device resolve_device(std::optional<Device> device);
/// Throws, naming the flag that asked for it, unless the GPU exists and is new enough.
Device require_gpu(std::string_view flag, int ordinal);

/// "cpu" or "cuda:0".
std::string device_name(Device device);
/// "cuda:0 (NVIDIA H100)", "cpu", or "cpu, because there is no GPU: <why>".
std::string describe_device(const Problem& problem);
/// "768 -> 3072 -> 768, gelu_tanh, bias".
std::string describe(const checkpoint::BlockShape& block);

/// "gpt2 at 16 tokens", or "gpt2 in mxfp8 at 16 tokens".
std::string describe_cell(const Model& model, std::int64_t tokens);

/// Throws InvalidArgument, saying that `what` takes only dense blocks, if the model has experts.
void require_dense(const Model& model, std::string_view what);

/// The fields model, hidden, intermediate, activation, gated, bias and precision; and experts and
/// top_k, if any.
nlohmann::ordered_json to_json(const Model& model);

}  // namespace tilepipe::cli
