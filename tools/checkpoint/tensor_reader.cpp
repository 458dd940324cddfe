#include "checkpoint/tensor_reader.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>
#include <set>

#include "checkpoint/file_error.hpp"
#include "checkpoint/weight_converter.hpp"
#include "core/number_format.hpp"

namespace tilepipe::checkpoint {

Sizes TensorReader::shape_of(const std::string& name) {
  const std::optional<StoredWeight> stored = find_weight(store_, name, words_);
  return stored ? stored->shape : Sizes{};
}

void TensorReader::want(const std::string& name, const Sizes& shape, HostWeight& target) {
  wanted_.push_back({name, shape, find_weight(store_, name, words_), &target});
}

void TensorReader::want(const std::string& name, const Sizes& shape, std::vector<float>& target) {
  if (!name.empty())
    wanted_.push_back({name, shape, find_weight(store_, name, words_), nullptr, &target});
}

/// A norm, an adapter or an undeclared bias changes what the block computes, so none is ignored.
void TensorReader::refuse_other_tensors(const std::string& prefix) const {
  std::set<std::string> known;
  for (const Wanted& tensor : wanted_) {
    if (tensor.stored) known.insert(tensor.stored->tensors.begin(), tensor.stored->tensors.end());
  }
  for (const std::string& name : store_.names_with_prefix(prefix)) {
    if (known.contains(name)) continue;
    throw FileError(store_.listing(),
                    fmt::format("holds '{}', which the block in config.json does not have{}", name,
                                name.ends_with(".bias")
                                    ? ""
                                    : "; run computes only projections, their biases and a router, "
                                      "and a quantised weight only its format's own scales"));
  }
}

void TensorReader::check_shape(const Wanted& tensor) {
  if (!tensor.stored)
    throw FileError(store_.listing(), fmt::format("has no tensor '{}'", tensor.name));
  if (tensor.stored->shape == tensor.shape) return;
  throw FileError(
      store_.file_of(tensor.stored->tensors.front()).path(),
      fmt::format("tensor '{}' has the shape [{}], but config.json implies [{}]", tensor.name,
                  fmt::join(tensor.stored->shape, ", "), fmt::join(tensor.shape, ", ")));
}

std::vector<float> TensorReader::read_floats(const Wanted& tensor) {
  const StoredWeight& stored = tensor.stored.value();
  // This also refuses values that are not finite.
  HostWeight rounded = stored.read(DType::kBFloat16);
  std::vector<float> values;
  if (stored.plain) {
    const std::string bytes = store_.file_of(tensor.name).read_bytes(tensor.name);
    for (std::size_t offset = 0; offset < bytes.size(); offset += bytes_of(*stored.plain))
      values.push_back(static_cast<float>(load(*stored.plain, &bytes[offset])));
    return values;
  }
  dequantize(rounded, DType::kBFloat16);
  for (const std::uint16_t bits : rounded.values)
    values.push_back(to_float(DType::kBFloat16, bits));
  return values;
}

DType TensorReader::read(std::span<const std::string> prefixes, std::optional<DType> dtype) {
  // What lies in the place of a missing tensor tells more than its absence.
  for (const std::string& prefix : prefixes) refuse_other_tensors(prefix);
  bool all_half = true;
  for (const Wanted& tensor : wanted_) {
    check_shape(tensor);
    all_half &= tensor.weight == nullptr || tensor.stored.value().is_half;
  }
  store_.require_true_index(prefixes);

  const DType chosen = dtype.value_or(all_half ? DType::kFloat16 : DType::kBFloat16);
  for (const Wanted& tensor : wanted_) {
    if (tensor.weight != nullptr) {
      *tensor.weight = tensor.stored.value().read(chosen);
    } else {
      *tensor.floats = read_floats(tensor);
    }
  }
  return chosen;
}

}  // namespace tilepipe::checkpoint
