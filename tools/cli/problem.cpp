#include "problem.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "backend/backend.hpp"
#include "core/activation.hpp"
#include "flag_checks.hpp"
#include "plan/machine.hpp"
#include "progress.hpp"
#include "runtime/tuning_cache.hpp"

namespace tilepipe::cli {
namespace {

// Keeps the product of any two sizes, in bytes, inside 64 bits.
constexpr std::int64_t kLargestSize = 1 << 30;

/// "a, b, c", from a table of the library.
std::string names_of(const auto& values) {
  std::string names;
  for (const auto value : values)
    names += fmt::format("{}{}", names.empty() ? "" : ", ", name(value));
  return names;
}

void require_parallel(const Model& model, int layers) {
  require_dense(model, "a run on several devices");
  const checkpoint::BlockShape& block = model.block;
  if (layers == 2 || (block.hidden == block.intermediate && !block.gated && !block.bias)) return;
  throw InvalidArgument(
      fmt::format("--layers {} needs equal widths and neither gate nor bias, but {} is {}", layers,
                  model.name, describe(block)));
}

/// The library skips such entries in silence, and the user may wonder why a call is not tuned.
void warn_of_skipped_winners() {
  const std::vector<std::string>& skipped = process_cache().skipped();
  if (skipped.empty()) return;
  fmt::print(stderr, "tilepipe: warning: skipped {} of the tuning cache's entries: {}{}\n",
             skipped.size(), skipped.front(), skipped.size() > 1 ? ", and so on" : "");
}

}  // namespace

void Problem::for_each_cell(const std::function<void(const Model&, std::int64_t)>& visit) const {
  Progress progress(models.size() * tokens.size());
  for (const Model& model : models) {
    for (const std::int64_t count : tokens) {
      progress.step(describe_cell(model, count));
      visit(model, count);
    }
  }
}

Options Problem::on_own_kernel() const {
  Options own = options;
  if (!models.empty() && models.front().has_experts() && options.kernel != Kernel::kCublasLt) {
    // Experts never take cuBLASLt. A named scheduler rules out the GEMV kernel, which has no tasks.
    if (has_quantized_weights() && own.scheduler == Scheduler::kAuto)
      own.scheduler = Scheduler::kDynamic;
    return own;
  }
  if (device.is_cpu() || options.kernel == Kernel::kHopper) return own;
  const Execution execution{.device = device, .options = options};
  own.kernel = offers_decode(execution) ? Kernel::kDecode : backend_of(execution).kernel;
  return own;
}

int Problem::usable_workers(int member) const {
  const int sms =
      (device_sets.empty() ? DeviceSet{{device}} : device_sets.front()).sms(member).value_or(1);
  return std::min(sms, options.max_sms.value_or(sms));
}

bool Problem::has_quantized_weights() const {
  return std::ranges::any_of(
      precisions, [](const WeightFormat& each) { return each.quantization.has_value(); });
}

std::string Problem::describe_device() const {
  if (why_cpu) return fmt::format("cpu, because {}", *why_cpu);
  return device.is_cpu() ? "cpu" : describe(DeviceSet{{device}});
}

void ProblemFlags::add_to(CLI::App& verb, const ProblemDefaults& defaults) {
  verb_ = &verb;
  values_ = defaults;
  add_model_flags(verb);
  takes_list(verb.add_option("--tokens", values_.tokens, "Rows of the input"), values_.lists)
      ->check(integer_from(0, kLargestSize))
      ->default_str(fmt::format("{}", fmt::join(values_.tokens, ",")));
  verb.footer("Presets: " + preset_names());
  if (values_.runs) {
    add_execution_flags(verb);
    verb.add_option("--span", span_,
                    "The whole of layer(), on random weights: the widths of attention's output and "
                    "of the next projection")
        ->expected(2)
        ->delimiter(',')
        ->check(integer_from(1, kLargestSize));
  }
  if (!values_.parallel) return;
  devices_.add_to(verb, values_.lists);
  // The strategy says what is pipelined.
  verb.get_option("--no-pipelined")->excludes("--devices", "--partitions");
  verb.get_option("--span")->excludes("--devices", "--partitions");
  verb.add_option("--layers", layers_, "On several devices: a chain of this many equal layers")
      ->check(integer_from(2, kMaxLayers));
}

void ProblemFlags::add_model_flags(CLI::App& verb) {
  CLI::Option* model = verb.add_option("--model", values_.models,
                                       "A preset, a Hugging Face folder or a cached Hub id");
  takes_list(model, values_.lists)->default_str(fmt::format("{}", fmt::join(values_.models, ",")));
  CLI::Option* hidden = verb.add_option("--hidden", block_.hidden, "Width of the input and output")
                            ->check(integer_from(1, kLargestSize));
  CLI::Option* intermediate =
      verb.add_option("--intermediate", block_.intermediate, "Width between the two GEMMs")
          ->check(integer_from(1, kLargestSize));
  CLI::Option* activation = add_named_option(verb, "--activation", block_.activation,
                                             parse_activation, "One of " + names_of(kActivations));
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

void ProblemFlags::add_execution_flags(CLI::App& verb) {
  add_named_option(verb, "--dtype", dtype_, parse_dtype, "bf16 or fp16")->default_str("bf16");
  const std::string formats =
      "Of the weights: bf16, fp16, or one of " + names_of(kRecipes) + "; FP8 may end in :e5m2";
  takes_list(verb.add_option("--precision", precisions_, formats), values_.lists)
      ->check(parsed_by(parse_precision));
  add_device_flag(verb, device_);
  add_named_option(verb, "--kernel", options_.kernel, parse_kernel,
                   "auto, decode, hopper, portable or cublaslt")
      ->default_str("auto");
  add_named_option(verb, "--scheduler", options_.scheduler, parse_scheduler,
                   "auto, single_tile, static or dynamic")
      ->default_str("auto");
  verb.add_flag_callback(
      "--no-pipelined", [this] { options_.pipelined = false; }, "Launch once for each GEMM");
  verb.add_option_function<std::string>(
      "--machine", [](const std::string& name) { plan_for(load_machine(name, "--machine")); },
      "Plan for this machine file or shipped machine");
  verb.add_option("--max-sms", options_.max_sms, "The most SMs or CPU threads to occupy")
      ->check(integer_from(1, std::numeric_limits<int>::max()));
  verb.add_option("--timeout-s", options_.timeout_s, "How long a tile waits for its input")
      ->check(positive_seconds());
}

std::vector<Model> ProblemFlags::resolve_models() const {
  if (block_.hidden > 0) {
    if (block_.top_k > block_.experts) {
      throw InvalidArgument(
          fmt::format("--top-k is {}, but must not be above --experts, which is {}", block_.top_k,
                      block_.experts));
    }
    return {{fmt::format("{}x{}", block_.hidden, block_.intermediate), block_}};
  }
  if (values_.models.empty()) {
    throw InvalidArgument("name a problem: --model, or --hidden, --intermediate and --activation");
  }
  std::vector<Model> models;
  models.reserve(values_.models.size());
  for (const std::string& name : values_.models) models.push_back(find_model(name));
  return models;
}

void ProblemFlags::resolve_precisions(Problem& problem) const {
  std::optional<DType> dtype = dtype_;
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

void ProblemFlags::resolve_devices(Problem& problem) const {
  problem.device = values_.runs ? resolve_device(device_) : Device::cpu();
  if (!problem.device.is_cpu()) {
    warn_of_skipped_winners();
  } else if (values_.runs && !device_) {
    problem.why_cpu = gpu::count() == 0 ? "there is no GPU: " + gpu::why_unavailable()
                                        : why_too_old(gpu::properties(0));
  }
  problem.device_sets = devices_.resolve(problem.device);
  if (!problem.device_sets.empty()) {
    problem.device = problem.device_sets.front().device();
  } else if (values_.parallel && verb_->count("--layers") > 0) {
    throw InvalidArgument("--layers needs --devices or --partitions");
  }
}

Problem ProblemFlags::resolve() const {
  Problem problem{
      .models = resolve_models(), .tokens = values_.tokens, .options = options_, .layers = layers_};
  resolve_precisions(problem);
  resolve_devices(problem);
  Problem defaults = problem;
  if (values_.adapt != nullptr) values_.adapt(defaults);
  if (verb_->count("--tokens") == 0) problem.tokens = defaults.tokens;
  if (verb_->count("--model") + verb_->count("--hidden") == 0) problem.models = defaults.models;

  for (Model& model : std::exchange(problem.models, {})) {
    if (!span_.empty()) {
      require_dense(model, "--span");
      model.span = {span_[0], span_[1]};
      model.folder.reset();
    }
    if (!problem.device_sets.empty()) require_parallel(model, layers_);
    if (problem.precisions.empty()) problem.models.emplace_back(model).weights = {problem.dtype};
    for (const WeightFormat& format : problem.precisions)
      problem.models.emplace_back(model).weights = format;
  }
  return problem;
}

}  // namespace tilepipe::cli
