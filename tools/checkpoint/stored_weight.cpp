#include "checkpoint/stored_weight.hpp"

#include <fmt/format.h>

#include <string_view>

#include "checkpoint/file_error.hpp"
#include "checkpoint/fp8_weight.hpp"

namespace tilepipe::checkpoint {
namespace {

/// Empty if there is no such tensor.
std::string dtype_of(TensorStore& store, const std::string& name) {
  return store.contains(name) ? store.file_of(name).info(name).dtype : "";
}

[[noreturn]] void refuse_format(const TensorStore& store, const std::string& name,
                                std::string_view format) {
  throw FileError(store.listing(),
                  fmt::format("holds '{}' as {}, which run cannot read; bench, tune and simulate "
                              "need only the config",
                              name, format));
}

/// AWQ and GPTQ, and compressed-tensors' integers, fill words of 32 bits.
std::optional<StoredWeight> find_packed_integers(TensorStore& store, const std::string& name) {
  if (store.contains(stem_of(name) + "qweight")) refuse_format(store, name, "AWQ or GPTQ");
  if (dtype_of(store, name + "_packed") == "I32") refuse_format(store, name, "packed INT4 or INT8");
  return std::nullopt;
}

/// Two values to a byte. The type of the scales tells the formats apart.
std::optional<StoredWeight> find_fp4(TensorStore& store, const std::string& name) {
  const auto is_bytes = [&](const char* ending) {
    const std::string dtype = dtype_of(store, name + ending);
    return dtype == "U8" || dtype == "I8" || dtype == "F4";
  };
  if (!is_bytes("") && !is_bytes("_packed") && !is_bytes("_blocks")) return std::nullopt;
  for (const std::string& scale : {name + "_scale", name + "_scales", stem_of(name) + "scale"}) {
    const std::string dtype = dtype_of(store, scale);
    if (dtype == "F8_E4M3") refuse_format(store, name, "NVFP4");
    if (dtype == "F8_E8M0" || dtype == "U8") refuse_format(store, name, "MXFP4");
  }
  return std::nullopt;
}

std::optional<StoredWeight> find_fp8(TensorStore& store, const std::string& name) {
  const auto weight = store.contains(name) ? Fp8Weight::find(store, name) : std::nullopt;
  if (!weight) return std::nullopt;
  std::vector<std::string> tensors = weight->companions();
  tensors.insert(tensors.begin(), name);
  return StoredWeight{store.file_of(name).info(name).shape, tensors, std::nullopt,
                      [&store, fp8 = *weight](DType dtype) { return fp8.read(store, dtype); }};
}

std::optional<StoredWeight> find_plain(TensorStore& store, const std::string& name) {
  if (!store.contains(name)) return std::nullopt;
  SafetensorsFile& file = store.file_of(name);
  const Sizes& shape = file.info(name).shape;
  const auto read = [&file, name, shape](DType dtype) {
    const auto size = [&](std::size_t from_end) {
      return static_cast<std::int64_t>(from_end < shape.size() ? shape.rbegin()[from_end] : 1);
    };
    return HostWeight{name, size(2), size(1), size(0), std::nullopt, file.read(name, dtype)};
  };
  return StoredWeight{shape, {name}, file.require_float(name), read};
}

}  // namespace

std::optional<StoredWeight> find_weight(TensorStore& store, const std::string& name) {
  for (const auto find : {find_packed_integers, find_fp4, find_fp8, find_plain}) {
    if (std::optional<StoredWeight> weight = find(store, name)) return weight;
  }
  return std::nullopt;
}

std::string stem_of(const std::string& name) {
  return name.ends_with(".weight") ? name.substr(0, name.rfind('.') + 1) : name + "_";
}

}  // namespace tilepipe::checkpoint
