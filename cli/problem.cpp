#include "problem.hpp"

#include <fmt/format.h>

#include <charconv>
#include <limits>
#include <nlohmann/json.hpp>
#include <string_view>
#include <utility>

#include "api/usable_gpu.hpp"
#include "checkpoint/model_config.hpp"
#include "core/experts.hpp"
#include "cuda/gpu.hpp"
#include "flag_checks.hpp"
#include "plan/machine.hpp"
#include "presets.hpp"
#include "tilepipe/tilepipe.hpp"
#include "tune/cache.hpp"
#include "verbs.hpp"

namespace tilepipe::cli {
namespace {

// Keeps the product of any two sizes, in bytes, inside 64 bits.
constexpr std::int64_t kLargestSize = 1 << 30;

std::string preset_names() {
  std::vector<std::string_view> names;
  for (const Preset& preset : presets()) names.push_back(preset.name);
  return fmt::format("{}", fmt::join(names, ", "));
}

Model find_model(const std::string& name) {
  const std::filesystem::path path = name;
  const std::optional<Preset> preset = find_preset(name);
  // A checkpoint is often cloned into a folder that is named like its preset.
  if (preset ? exists(path / "config.json") : is_directory(path)) {
    return {name, checkpoint::read_model_config(path).block, path};
  }
  if (preset) return {std::string(preset->name), preset->block};
  if (exists(path)) {
    throw InvalidArgument(
        fmt::format("--model '{}' is a file; name the folder that holds config.json", name));
  }
  throw InvalidArgument(fmt::format(
      "--model '{}' is neither a folder nor a preset. The presets are {}", name, preset_names()));
}

/// The library skips such entries in silence, and the user may wonder why a call is not tuned.
void warn_of_skipped_winners() {
  const std::vector<std::string>& skipped = process_cache().skipped();
  if (skipped.empty()) return;
  fmt::print(stderr, "tilepipe: warning: skipped {} of the tuning cache's entries: {}{}\n",
             skipped.size(), skipped.front(), skipped.size() > 1 ? ", and so on" : "");
}

}  // namespace

Device parse_device(std::string_view text) {
  if (text == "cpu") return Device::cpu();
  if (text == "cuda") return Device::cuda();
  constexpr std::string_view kPrefix = "cuda:";
  const std::string_view digits = text.substr(text.starts_with(kPrefix) ? kPrefix.size() : 0);
  int ordinal = -1;
  std::from_chars(digits.data(), digits.data() + digits.size(), ordinal);
  if (ordinal < 0 || digits != std::to_string(ordinal)) {
    throw InvalidArgument(fmt::format("'{}' must be cpu, cuda, cuda:N or N", text));
  }
  return Device::cuda(ordinal);
}

CLI::Option* add_device_flag(CLI::App& verb, std::optional<Device>& device) {
  const auto parse = [](std::string_view text) {
    return text == "auto" ? std::nullopt : std::optional(parse_device(text));
  };
  return verb
      .add_option_function<std::string>(
          "--device", [&device, parse](const std::string& text) { device = parse(text); },
          "auto, cpu, cuda, cuda:N or N")
      ->check(parsed_by(parse))
      ->default_str("auto");
}

Device resolve_device(std::optional<Device> device) {
  if (!device) return default_device();
  return device->is_cpu() ? *device : require_gpu("--device " + device_name(*device), device->gpu);
}

void ProblemFlags::add_to(CLI::App& verb, ProblemDefaults defaults) {
  models_ = std::move(defaults.models);
  tokens_ = std::move(defaults.tokens);
  add_model_flags(verb, defaults.lists);
  CLI::Option* tokens = verb.add_option("--tokens", tokens_, "Rows of the input")
                            ->check(integer_from(0, kLargestSize))
                            ->default_str(fmt::format("{}", fmt::join(tokens_, ",")));
  if (defaults.lists) {
    tokens->delimiter(',');
  } else {
    tokens->expected(1)->allow_extra_args(false);
  }
  if (defaults.runs) {
    add_execution_flags(verb, defaults.lists);
  } else {
    device_ = Device::cpu();
  }
  verb.footer("Presets: " + preset_names());
}

void ProblemFlags::add_model_flags(CLI::App& verb, bool lists) {
  CLI::Option* model = verb.add_option("--model", models_, "A preset or a Hugging Face folder")
                           ->default_str(fmt::format("{}", fmt::join(models_, ",")));
  if (lists) {
    model->delimiter(',');
  } else {
    model->expected(1)->allow_extra_args(false);
  }
  CLI::Option* hidden = verb.add_option("--hidden", block_.hidden, "Width of the input and output")
                            ->check(integer_from(1, kLargestSize));
  CLI::Option* intermediate =
      verb.add_option("--intermediate", block_.intermediate, "Width between the two GEMMs")
          ->check(integer_from(1, kLargestSize));
  CLI::Option* activation =
      verb.add_option("--activation", activation_, "identity, relu, relu2, gelu, gelu_tanh or silu")
          ->check(parsed_by(parse_activation));
  CLI::Option* gated = verb.add_flag("--gated", block_.gated, "Use act(gate(x)) * up(x)");
  CLI::Option* bias = verb.add_flag("--bias", block_.bias, "Give every projection a bias");
  CLI::Option* experts =
      verb.add_option("--experts", block_.experts, "Make it a mixture of this many such blocks")
          ->check(integer_from(1, kMaxExperts));
  CLI::Option* top_k = verb.add_option("--top-k", block_.top_k, "The experts that each token takes")
                           ->check(integer_from(1, kMaxExperts));
  experts->needs(top_k);
  top_k->needs(experts);
  hidden->excludes(model)->needs(intermediate, activation);
  for (CLI::Option* option : {intermediate, activation, gated, bias, experts})
    option->needs(hidden);
}

void ProblemFlags::add_execution_flags(CLI::App& verb, bool lists) {
  verb.add_option("--dtype", dtype_, "bf16 or fp16")
      ->check(parsed_by(parse_dtype))
      ->default_str("bf16");
  CLI::Option* precision =
      verb.add_option("--precision", precisions_,
                      "Of the weights: bf16, fp16, fp8_tensor, fp8_row, fp8_block or mxfp8. "
                      "The last four may end in :e5m2")
          ->check(parsed_by(parse_precision));
  if (lists) {
    precision->delimiter(',');
  } else {
    precision->expected(1)->allow_extra_args(false);
  }
  add_device_flag(verb, device_);
  verb.add_option("--kernel", kernel_, "auto, hopper, portable or cublaslt")
      ->check(parsed_by(parse_kernel))
      ->capture_default_str();
  verb.add_option("--scheduler", scheduler_, "auto, single_tile, static or dynamic")
      ->check(parsed_by(parse_scheduler))
      ->capture_default_str();
  verb.add_flag_callback(
      "--no-pipelined", [this] { options_.pipelined = false; }, "Launch once for each GEMM");
  verb.add_option_function<std::string>(
      "--machine", [](const std::string& name) { plan_for(load_machine(name, "--machine")); },
      "Plan for this machine file or shipped machine");
  verb.add_option("--max-sms", options_.max_sms, "The most SMs or CPU threads to occupy")
      ->check(integer_from(1, std::numeric_limits<int>::max()));
  verb.add_option("--timeout-s", options_.timeout_s, "How long a tile waits for its input")
      ->check(positive_seconds())
      ->capture_default_str();
}

std::vector<Model> ProblemFlags::resolve_models() const {
  if (block_.hidden > 0) {
    Model model{fmt::format("{}x{}", block_.hidden, block_.intermediate), block_};
    model.block.activation = parse_activation(activation_);
    if (block_.top_k > block_.experts) {
      throw InvalidArgument(
          fmt::format("--top-k is {}, but must not be above --experts, which is {}", block_.top_k,
                      block_.experts));
    }
    return {model};
  }
  if (models_.empty()) {
    throw InvalidArgument("name a problem: --model, or --hidden, --intermediate and --activation");
  }
  std::vector<Model> models;
  models.reserve(models_.size());
  for (const std::string& name : models_) models.push_back(find_model(name));
  return models;
}

void ProblemFlags::resolve_precisions(Problem& problem) const {
  std::optional<DType> dtype;
  if (dtype_) dtype = parse_dtype(*dtype_);
  for (const std::string& text : precisions_) {
    const WeightFormat& format = problem.precisions.emplace_back(parse_precision(text));
    if (format.quantization) continue;
    if (dtype.value_or(format.dtype) != format.dtype) {
      throw InvalidArgument(fmt::format(
          "--precision is {}, but the other tensors are {}, and a run has one 16-bit format", text,
          name(*dtype)));
    }
    dtype = format.dtype;
  }
  problem.dtype = dtype.value_or(DType::kBFloat16);
  for (WeightFormat& format : problem.precisions) format.dtype = problem.dtype;
}

void Problem::set_models(const std::vector<Model>& named) {
  models.clear();
  for (const Model& model : named) {
    if (precisions.empty()) models.emplace_back(model).weights = {dtype};
    for (const WeightFormat& format : precisions) models.emplace_back(model).weights = format;
  }
}

Problem ProblemFlags::resolve() const {
  Problem problem;
  resolve_precisions(problem);
  problem.set_models(resolve_models());
  problem.tokens = tokens_;
  problem.options = options_;
  problem.options.scheduler = parse_scheduler(scheduler_);
  problem.options.kernel = parse_kernel(kernel_);
  problem.device = resolve_device(device_);
  if (!problem.device.is_cpu()) {
    warn_of_skipped_winners();
  } else if (!device_) {
    problem.why_cpu = gpu::count() == 0 ? "there is no GPU: " + gpu::why_unavailable()
                                        : why_too_old(gpu::properties(0));
  }
  return problem;
}

Device require_gpu(std::string_view flag, int ordinal) {
  if (gpu::count() == 0) {
    throw DeviceError(fmt::format("{}: there is no GPU: {}", flag, gpu::why_unavailable()));
  }
  if (const auto reason = why_too_old(gpu::properties(ordinal))) {
    throw DeviceError(fmt::format("{}: {}", flag, *reason));
  }
  return Device::cuda(ordinal);
}

std::string device_name(Device device) {
  return device.is_cpu() ? "cpu" : fmt::format("cuda:{}", device.gpu);
}

std::string describe_device(const Problem& problem) {
  if (problem.why_cpu) return fmt::format("cpu, because {}", *problem.why_cpu);
  if (problem.device.is_cpu()) return "cpu";
  return fmt::format("{} ({})", device_name(problem.device),
                     gpu::properties(problem.device.gpu).name);
}

std::string describe(const checkpoint::BlockShape& block) {
  return fmt::format(
      "{0} -> {1} -> {0}, {2}{3}{4}{5}", block.hidden, block.intermediate,
      block.gated ? "gated " : "", name(block.activation), block.bias ? ", bias" : "",
      block.experts > 0 ? fmt::format(", top {} of {} experts", block.top_k, block.experts) : "");
}

std::string describe_cell(const Model& model, std::int64_t tokens) {
  return fmt::format("{}{} at {} tokens", model.name,
                     model.weights.quantization ? " in " + precision_name(model.weights) : "",
                     tokens);
}

void require_dense(const Model& model, std::string_view what) {
  if (!model.has_experts()) return;
  throw InvalidArgument(
      fmt::format("{} has experts, but {} takes only dense blocks", model.name, what));
}

nlohmann::ordered_json to_json(const Model& model) {
  nlohmann::ordered_json json = {{"model", model.name},
                                 {"hidden", model.block.hidden},
                                 {"intermediate", model.block.intermediate},
                                 {"activation", name(model.block.activation)},
                                 {"gated", model.block.gated},
                                 {"bias", model.block.bias},
                                 {"precision", precision_name(model.weights)}};
  if (model.has_experts()) {
    json.update({{"experts", model.block.experts}, {"top_k", model.block.top_k}});
  }
  return json;
}

}  // namespace tilepipe::cli
