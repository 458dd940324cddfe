#include "model.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>

#include "checkpoint/hub_cache.hpp"
#include "checkpoint/model_config.hpp"
#include "tilepipe/errors.hpp"

namespace tilepipe::cli {
namespace {

using checkpoint::BlockShape;

struct Preset {
  std::string_view name;
  BlockShape block;
};

constexpr BlockShape swiglu(std::int64_t hidden, std::int64_t intermediate) {
  return {hidden, intermediate, Activation::kSilu, /*gated=*/true, /*bias=*/false};
}

constexpr BlockShape geglu(std::int64_t hidden, std::int64_t intermediate) {
  return {hidden, intermediate, Activation::kGeluTanh, /*gated=*/true, /*bias=*/false};
}

constexpr BlockShape gelu_with_bias(std::int64_t hidden, std::int64_t intermediate) {
  return {hidden, intermediate, Activation::kGeluTanh, /*gated=*/false, /*bias=*/true};
}

constexpr BlockShape experts_of(BlockShape expert, int count, int top_k) {
  expert.experts = count;
  expert.top_k = top_k;
  return expert;
}

constexpr auto kPresets = std::to_array<Preset>({
    {"paper", {8192, 8192, Activation::kIdentity}},  // The two GEMMs of CTA-Pipelining.
    {"llama3.2-1b", swiglu(2048, 8192)},
    {"llama3-8b", swiglu(4096, 14336)},
    {"llama3-70b", swiglu(8192, 28672)},
    {"llama3-70b-tp8", swiglu(8192, 3584)},
    {"qwen2.5-7b", swiglu(3584, 18944)},
    {"qwen2.5-72b", swiglu(8192, 29568)},
    {"qwen3-8b", swiglu(4096, 12288)},
    {"qwen3-32b", swiglu(5120, 25600)},
    {"gemma2-2b", geglu(2304, 9216)},
    {"gemma2-9b", geglu(3584, 14336)},
    {"gemma2-27b", geglu(4608, 36864)},
    {"gemma3-1b", geglu(1152, 6912)},
    {"gemma3-4b", geglu(2560, 10240)},
    {"gemma3-12b", geglu(3840, 15360)},
    {"gemma3-27b", geglu(5376, 21504)},
    {"phi3-mini", swiglu(3072, 8192)},
    {"gpt2", gelu_with_bias(768, 3072)},
    {"smollm2-135m", swiglu(576, 1536)},
    {"wan2.2-5b", gelu_with_bias(3072, 14336)},
    {"wan2.2-a14b", gelu_with_bias(5120, 13824)},
    {"mixtral-8x7b", experts_of(swiglu(4096, 14336), 8, 2)},
    {"qwen3-30b-a3b", experts_of(swiglu(2048, 768), 128, 8)},
    {"olmoe-1b-7b", experts_of(swiglu(2048, 1024), 64, 8)},
    // The dense blocks inside mixture-of-experts models.
    {"deepseek-v3-dense", swiglu(7168, 18432)},
    {"gemma4-26b-dense", geglu(2816, 2112)},
    {"nemotron3-nano-shared", {2688, 3712, Activation::kRelu2}},
});

}  // namespace

std::string precision_name(const WeightFormat& format) {
  if (!format.quantization) return std::string(name(format.dtype));
  const auto [recipe, encoding] = *format.quantization;
  if (encoding == Fp8Format::kE4M3) return std::string(name(recipe));
  return fmt::format("{}:{}", name(recipe), name(encoding));
}

WeightFormat parse_precision(std::string_view text) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    if (text == name(dtype)) return {dtype};
  }
  try {
    const std::size_t colon = text.find(':');
    Quantization kind{parse_recipe(text.substr(0, colon))};
    if (colon == std::string_view::npos) return {.quantization = kind};
    if (traits(kind.recipe).code_type != CodeType::kFp8)
      throw InvalidArgument("only FP8 has a format");
    kind.format = parse_fp8_format(text.substr(colon + 1));
    return {.quantization = kind};
  } catch (const InvalidArgument& error) {
    throw InvalidArgument(
        fmt::format("'{}' must be bf16, fp16, RECIPE or RECIPE:FORMAT; {}", text, error.what()));
  }
}

BlockSpec Model::spec(std::int64_t tokens, int layers) const {
  ChainShape shape =
      mlp_shape(tokens, block.hidden, block.intermediate, block.activation, block.gated);
  shape.layer_count = layers;
  for (int index = 0; index < layers; ++index) {
    LayerShape& layer = shape.layer_storage[index] = shape.layer_storage[index % 2];
    layer.activation = index + 1 < layers ? block.activation : Activation::kIdentity;
  }
  return quantized({.dtype = weights.dtype,
                    .shape = shape,
                    .biased = block.bias,
                    .experts = block.experts,
                    .top_k = block.top_k,
                    .span = span},
                   weights.quantization);
}

std::optional<Model> find_preset(std::string_view name) {
  const auto same_letter = [](unsigned char given, unsigned char known) {
    return std::tolower(given) == known;
  };
  for (const Preset& preset : kPresets) {
    if (std::ranges::equal(name, preset.name, same_letter))
      return Model{std::string(preset.name), preset.block};
  }
  return std::nullopt;
}

std::string preset_names() {
  std::array<std::string_view, kPresets.size()> names;
  std::ranges::transform(kPresets, names.begin(), &Preset::name);
  return fmt::format("{}", fmt::join(names, ", "));
}

Model find_model(const std::string& name) {
  const std::filesystem::path path = name;
  const std::optional<Model> preset = find_preset(name);
  // A checkpoint is often cloned into a folder that is named like its preset.
  if (preset ? exists(path / "config.json") : is_directory(path)) {
    return {name, checkpoint::read_main_block(path), path};
  }
  if (preset) return *preset;
  if (exists(path)) {
    throw InvalidArgument(
        fmt::format("--model '{}' is a file; name the folder that holds config.json", name));
  }
  if (const auto cached = checkpoint::find_in_hub_cache(name))
    return {name, checkpoint::read_main_block(*cached), cached};
  throw InvalidArgument(
      fmt::format("--model '{}' is neither a folder, a preset nor a model in the Hugging Face "
                  "cache. The presets are {}",
                  name, preset_names()));
}

std::string describe(const BlockShape& block, int layers) {
  if (layers != 2)
    return fmt::format("{0} layers of {1} -> {1}, {2}", layers, block.hidden,
                       name(block.activation));
  return fmt::format(
      "{0} -> {1} -> {0}, {2}{3}{4}{5}", block.hidden, block.intermediate,
      block.gated ? "gated " : "", name(block.activation), block.bias ? ", bias" : "",
      block.experts > 0 ? fmt::format(", top {} of {} experts", block.top_k, block.experts) : "");
}

std::string describe(const Model& model, int layers) {
  if (!model.span) return describe(model.block, layers);
  return fmt::format("{}, between projections from {} and to {}", describe(model.block),
                     model.span->attended, model.span->projected);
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

Json cell_json(const Model& model, std::int64_t tokens, const Json& more) {
  Json json = {{"model", model.name},
               {"hidden", model.block.hidden},
               {"intermediate", model.block.intermediate},
               {"activation", name(model.block.activation)},
               {"gated", model.block.gated},
               {"bias", model.block.bias},
               {"precision", precision_name(model.weights)},
               {"tokens", tokens}};
  if (model.has_experts())
    json.update({{"experts", model.block.experts}, {"top_k", model.block.top_k}});
  if (model.span)
    json.update({{"attended", model.span->attended}, {"projected", model.span->projected}});
  return merged(json, more);
}

std::vector<Column> cell_columns(const std::vector<Column>& more) {
  std::vector<Column> columns{{"model", "model"}, {"weights", "precision"}, {"tokens", "tokens"}};
  columns.insert(columns.end(), more.begin(), more.end());
  return columns;
}

}  // namespace tilepipe::cli
