#include "checkpoint/quantization_config.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <initializer_list>
#include <string>
#include <string_view>

#include "checkpoint/file_error.hpp"
#include "checkpoint/json_file.hpp"
#include "checkpoint/words.hpp"

namespace tilepipe::checkpoint {
namespace {

using nlohmann::json;

// Under these, a weight's own tensors show its format. Other methods may change a weight that looks
// plain, as BitNet's does.
constexpr auto kMethods = std::to_array<std::string_view>(
    {"fp8", "mxfp8", "fbgemm_fp8", "compressed-tensors", "modelopt", "modelopt_fp4",
     "modelopt_mixed", "mxfp4", "awq", "gptq", "auto-round", "bitsandbytes"});

[[noreturn]] void refuse_quantization(const std::filesystem::path& path, std::string_view setting,
                                      std::string_view rule) {
  throw FileError(path, fmt::format("describes a quantised checkpoint that cannot be read ({}); {}",
                                    setting, rule));
}

/// An absent setting passes. Each choice is JSON text.
void require_setting(const std::filesystem::path& path, const json& settings, std::string_view key,
                     std::initializer_list<std::string_view> choices) {
  const json* value = find_member(settings, key);
  if (value == nullptr) return;
  const auto is_chosen = [&](std::string_view choice) { return *value == json::parse(choice); };
  if (std::ranges::any_of(choices, is_chosen)) return;
  refuse_quantization(path, fmt::format("{} {}", key, quote(*value)),
                      fmt::format("it must be {}", fmt::join(choices, " or ")));
}

void check_compressed_tensors(const std::filesystem::path& path, const json& settings) {
  if (const json* sparsity = find_member(settings, "sparsity_config")) {
    require_setting(path, *sparsity, "format", {R"("dense")"});
  }
  const json* transforms = find_member(settings, "transform_config");
  if (transforms != nullptr && !transforms->empty()) {
    refuse_quantization(path, "transform_config", "rotations change what the block computes");
  }
  const json* groups = find_member(settings, "config_groups");
  if (groups == nullptr) return;
  for (const json& group : *groups) {
    const json* weights = find_member(group, "weights");
    if (weights == nullptr) continue;
    const json* bits = find_member(*weights, "num_bits");
    const json* type = find_member(*weights, "type");
    // The tensors of any other group are not FP8.
    if ((bits != nullptr && *bits != 8) || (type != nullptr && *type != "float")) continue;
    require_setting(path, *weights, "symmetric", {"true"});
    require_setting(path, *weights, "block_structure", {"[128,128]", R"("128x128")"});
    require_setting(path, *weights, "group_size", {"32", "-1"});
  }
}

/// Empty unless it is text.
std::string lower_case(const json& value) {
  std::string text = value.is_string() ? value.get<std::string>() : "";
  std::ranges::transform(text, text.begin(), [](unsigned char each) { return std::tolower(each); });
  return text;
}

WordFormat word_format(const json& settings, const json& method) {
  using enum WordFormat::Layout;
  const std::string name = lower_case(method);
  const auto unknown = [&](std::string_view key, const json& value) {
    return WordFormat{kUnknown, fmt::format("a qweight with the {} {}", key, quote(value))};
  };
  if (name != "awq" && name != "gptq") return unknown("quant_method", method);
  for (const char* key : {"rotation", "adapter", "is_marlin_format"}) {
    const json* value = find_member(settings, key);
    if (value != nullptr && *value != false && !value->empty()) return unknown(key, *value);
  }
  bool is_second = false;
  for (const char* key : {"version", "format", "checkpoint_format"}) {
    const json* value = find_member(settings, key);
    if (value == nullptr) continue;
    const std::string packing = lower_case(*value);
    is_second = name == "gptq" && packing == "gptq_v2";
    if (!is_second && packing != (name == "awq" ? "gemm" : "gptq")) return unknown(key, *value);
  }
  if (name == "awq") return {kAwq};
  if (is_second) return {kGptq};
  const json* meta = find_member(settings, "meta");
  const json* writer = meta == nullptr ? nullptr : find_member(*meta, "quantizer");
  return {writer != nullptr && mentions(writer->dump(), {"gptqmodel"}) ? kGptqWordLessOnes
                                                                       : kGptqLessOne};
}

void check_method(const std::filesystem::path& path, const json& method) {
  if (std::ranges::count(kMethods, lower_case(method)) > 0) return;
  refuse_quantization(path, "quant_method " + quote(method),
                      fmt::format("it must be one of {}", fmt::join(kMethods, ", ")));
}

void check_quantization(const std::filesystem::path& path, const json& config, WordFormat& words) {
  for (const char* key : {"quantization_config", "compression_config", "quantization"}) {
    const json* settings = find_member(config, key);
    if (settings == nullptr || settings->empty()) continue;
    if (const json* method = find_member(*settings, "quant_method")) {
      check_method(path, *method);
      words = word_format(*settings, *method);
    } else if (!settings->is_object() || !settings->contains("quant_algo")) {
      refuse_quantization(path, key, "it names neither a quant_method nor a quant_algo");
    }
    require_setting(path, *settings, "weight_block_size", {"[128,128]", "[1,32]"});
    check_compressed_tensors(path, *settings);
  }
}

}  // namespace

WordFormat read_quantization_config(const std::filesystem::path& folder) {
  WordFormat words;
  // Only the second file may tell of ModelOpt.
  for (const char* name : {"config.json", "hf_quant_config.json"}) {
    const std::filesystem::path path = folder / name;
    if (!exists(path)) continue;
    const json config = read_json_object(path);
    check_quantization(path, config, words);
    if (const json* inner = find_member(config, "text_config"))
      check_quantization(path, *inner, words);
  }
  return words;
}

}  // namespace tilepipe::checkpoint
