#include "checkpoint/fp4_weight.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <vector>

#include "checkpoint/packed_tensors.hpp"
#include "core/arithmetic.hpp"

namespace tilepipe::checkpoint {
namespace {

/// gpt-oss gives each block of 32 values a dimension of its own.
constexpr std::uint64_t kBlockBytes = 16;

/// Empty if there is none.
std::string first_present(const TensorStore& store, std::initializer_list<std::string> names) {
  const auto* found = std::ranges::find_if(names, [&](auto& each) { return store.contains(each); });
  return found == names.end() ? "" : *found;
}

/// In values.
Sizes shape_of(const PackedTensors& tensors, const std::string& codes) {
  const bool has_blocks = codes.ends_with("_blocks");
  Sizes shape = tensors.shape(codes, has_blocks ? 4 : 2);
  if (has_blocks) {
    tensors.require(codes, {"U8"}, {shape[0], shape[1], shape[2], kBlockBytes});
    shape = {shape[0], shape[1], shape[2] * kBlockBytes};
  }
  shape.back() *= 2;
  return shape;
}

/// ModelOpt's multiplies, and compressed-tensors' divides.
float read_global_scale(const PackedTensors& tensors, const std::string& name) {
  const float stored = tensors.read<float>(name).front();
  const float factor = name.ends_with("_global_scale") ? 1 / stored : stored;
  if (!std::isfinite(stored) || factor < 0)
    tensors.refuse(fmt::format("NVFP4 with the global scale {:g}", stored));
  return factor;
}

}  // namespace

std::optional<StoredWeight> find_fp4(TensorStore& store, const std::string& name) {
  const PackedTensors tensors(store, name);
  const std::string stem = stem_of(name);
  const std::string codes = first_present(store, {name + "_packed", name + "_blocks", name});
  const std::string scales =
      first_present(store, {name + "_scale", name + "_scales", stem + "scale"});
  const std::string code_type = tensors.info(codes).dtype;
  const std::string scale_type = tensors.info(scales).dtype;
  if ((code_type != "U8" && code_type != "I8") || scales.empty()) return std::nullopt;
  if (scale_type != "F8_E4M3" && scale_type != "F8_E8M0" && scale_type != "U8")
    tensors.refuse(
        fmt::format("{} with {} scales, so neither NVFP4 nor MXFP4", code_type, scale_type));

  const Recipe recipe = scale_type == "F8_E4M3" ? Recipe::kNvfp4 : Recipe::kMxfp4;
  const Sizes shape = shape_of(tensors, codes);
  Sizes grid = shape;
  grid.back() = ceil_div<std::uint64_t>(shape.back(), traits(recipe).block_columns);
  tensors.require(scales, {scale_type}, grid);
  std::vector<std::string> names{codes, scales, stem + "input_scale", stem + "input_global_scale"};
  std::string global;
  if (traits(recipe).has_global_scale) {
    global = store.contains(name + "_scale_2") ? name + "_scale_2" : name + "_global_scale";
    tensors.require(global, {"F32"}, tensors.info(global).shape.empty() ? Sizes{} : Sizes{1});
    names.push_back(global);
  }
  const auto read = [=](DType dtype) {
    HostWeight weight = empty_weight(name, shape);
    weight.kind = {recipe};
    weight.bytes = tensors.read<std::uint8_t>(codes);
    weight.scales = tensors.read<std::uint8_t>(scales);
    if (!global.empty())
      set_global_scales(weight, std::vector(weight.count, read_global_scale(tensors, global)));
    tensors.require_finite(weight, dtype);
    return weight;
  };
  return StoredWeight{shape, names, std::nullopt, read};
}

}  // namespace tilepipe::checkpoint
