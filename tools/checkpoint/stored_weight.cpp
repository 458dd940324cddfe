#include "checkpoint/stored_weight.hpp"

#include "checkpoint/fp4_weight.hpp"
#include "checkpoint/fp8_weight.hpp"
#include "checkpoint/int4_weight.hpp"

namespace tilepipe::checkpoint {
namespace {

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
    HostWeight weight = empty_weight(name, shape);
    weight.values = file.read(name, dtype);
    return weight;
  };
  const StoredFloat format = file.require_float(name);
  return StoredWeight{shape, {name}, format, read, format == StoredFloat::kFloat16};
}

}  // namespace

std::optional<StoredWeight> find_weight(TensorStore& store, const std::string& name,
                                        const WordFormat& words) {
  if (std::optional<StoredWeight> weight = find_int4(store, name, words)) return weight;
  for (const auto find : {find_fp4, find_fp8, find_plain}) {
    if (std::optional<StoredWeight> weight = find(store, name)) return weight;
  }
  return std::nullopt;
}

HostWeight empty_weight(const std::string& name, const Sizes& shape) {
  const auto size = [&](std::size_t from_end) {
    return static_cast<std::int64_t>(from_end < shape.size() ? shape.rbegin()[from_end] : 1);
  };
  return {name, size(2), size(1), size(0)};
}

std::string stem_of(const std::string& name) {
  return name.ends_with(".weight") ? name.substr(0, name.rfind('.') + 1) : name + "_";
}

}  // namespace tilepipe::checkpoint
