#include "checkpoint/int4_weight.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <numeric>
#include <tuple>
#include <vector>

#include "checkpoint/packed_tensors.hpp"
#include "core/arithmetic.hpp"
#include "core/four_bit.hpp"
#include "core/quantized_weight.hpp"

namespace tilepipe::checkpoint {
namespace {

using Words = std::vector<std::uint32_t>;

constexpr std::uint64_t kCodesPerWord = 8;

/// A matrix of words that holds a code for each output and each column, or each group.
struct WordMatrix {
  std::string name;
  /// The outputs are its columns, and not its rows.
  bool has_inputs_first;
  /// A word holds eight outputs, and not eight columns.
  bool packs_outputs;
  /// AWQ: the even ones of the eight come first.
  bool is_shuffled = false;

  [[nodiscard]] Sizes shape(std::uint64_t outputs, std::uint64_t columns) const {
    std::uint64_t& packed = packs_outputs ? outputs : columns;
    packed = ceil_div(packed, kCodesPerWord);
    return has_inputs_first ? Sizes{columns, outputs} : Sizes{outputs, columns};
  }
  /// `width` is the number of words in a row.
  [[nodiscard]] std::uint8_t code_at(const Words& words, std::uint64_t width, std::uint64_t output,
                                     std::uint64_t column) const {
    std::uint64_t& packed = packs_outputs ? output : column;
    std::uint64_t place = packed % kCodesPerWord;
    packed /= kCodesPerWord;
    if (is_shuffled) place = place / 2 + place % 2 * 4;
    const std::uint64_t index =
        has_inputs_first ? column * width + output : output * width + column;
    return words[index] >> 4 * place & 15;
  }
};

struct Int4Weight {
  PackedTensors tensors;
  WordMatrix codes;
  WordMatrix zero_points;
  std::string scales;
  /// The group of each column.
  std::string group_index;
  WordFormat::Layout layout = WordFormat::Layout::kUnknown;
  std::uint64_t rows = 0;
  std::uint64_t columns = 0;
  std::uint64_t groups = 0;
  Recipe recipe = {};

  [[nodiscard]] bool has(const std::string& name) const {
    return !tensors.info(name).dtype.empty();
  }
};

void require_four_bits(const Int4Weight& weight, std::uint64_t words, std::uint64_t codes) {
  if (words != ceil_div(codes, kCodesPerWord))
    weight.tensors.refuse(fmt::format("packed integers of {} bits", 32 * words / codes));
}

/// Without an index, only whole groups tell their size.
Recipe recipe_of(const Int4Weight& weight) {
  if (weight.groups == 1) return Recipe::kInt4Row;
  for (const Recipe recipe : kRecipes) {
    const auto size = static_cast<std::uint64_t>(traits(recipe).block_columns);
    if (traits(recipe).has_zero_points && ceil_div(weight.columns, size) == weight.groups &&
        (weight.columns % size == 0 || weight.has(weight.group_index))) {
      return recipe;
    }
  }
  weight.tensors.refuse(
      fmt::format("INT4 in groups of {} columns", ceil_div(weight.columns, weight.groups)));
}

Int4Weight open_compressed(const PackedTensors& tensors) {
  const std::string& name = tensors.name();
  Int4Weight weight{tensors,
                    {name + "_packed", false, false},
                    {name + "_zero_point", false, true},
                    name + "_scale",
                    name + "_g_idx"};
  const Sizes words = tensors.shape(weight.codes.name, 2);
  const std::string sizes = name + "_shape";
  tensors.require(sizes, {"I64", "I32"}, {2});
  weight.rows = words[0];
  weight.columns = tensors.info(sizes).dtype == "I64" ? tensors.read<std::uint64_t>(sizes)[1]
                                                      : tensors.read<std::uint32_t>(sizes)[1];
  if (weight.columns == 0 || weight.columns > 32 * words[1] || weight.columns % 2 != 0)
    tensors.refuse(fmt::format("packed integers in {} columns", weight.columns));
  require_four_bits(weight, words[1], weight.columns);
  weight.groups = tensors.shape(weight.scales, 2)[1];
  return weight;
}

Int4Weight open_qweight(const PackedTensors& tensors, const WordFormat& format) {
  if (format.layout == WordFormat::Layout::kUnknown) tensors.refuse(format.name);
  const std::string stem = stem_of(tensors.name());
  const bool is_awq = format.layout == WordFormat::Layout::kAwq;
  Int4Weight weight{tensors,
                    {stem + "qweight", true, is_awq, is_awq},
                    {stem + "qzeros", true, true, is_awq},
                    stem + "scales",
                    stem + "g_idx",
                    format.layout};
  const Sizes words = tensors.shape(weight.codes.name, 2);
  tensors.require(weight.codes.name, {"I32"}, words);
  const Sizes grid = tensors.shape(weight.scales, 2);
  weight.groups = grid[0];
  weight.rows = grid[1];
  weight.columns = is_awq ? words[0] : words[0] * kCodesPerWord;
  require_four_bits(weight, tensors.shape(weight.zero_points.name, 2)[1], weight.rows);
  if (weight.columns % 2 != 0) tensors.refuse("AWQ with an odd number of columns");
  return weight;
}

/// The stored column for each place, such that groups are runs.
std::vector<std::int32_t> read_order(const Int4Weight& weight) {
  std::vector<std::int32_t> order(weight.columns);
  std::iota(order.begin(), order.end(), 0);
  if (!weight.has(weight.group_index)) return order;
  const auto groups = weight.tensors.read<std::int32_t>(weight.group_index);
  std::ranges::stable_sort(order, {}, [&](std::int32_t column) { return groups[column]; });
  for (std::int64_t place = 0; place < std::ssize(order); ++place) {
    if (groups[order[place]] != place / traits(weight.recipe).block_columns)
      weight.tensors.refuse("INT4 whose g_idx does not make groups of 32, 64, 128 or a row");
  }
  return order;
}

/// Empty if all are the middle code.
std::vector<std::uint8_t> read_zero_points(const Int4Weight& weight) {
  const WordMatrix& matrix = weight.zero_points;
  if (!weight.has(matrix.name)) return {};
  Words words = weight.tensors.read<std::uint32_t>(matrix.name);
  constexpr std::uint32_t kOnes = 0x11111111;
  for (std::uint32_t& word : words) {
    // A zero point of 0 wraps around. Writers differ in what that does to the rest of its word.
    const bool has_wrapped = (word & word >> 1 & word >> 2 & word >> 3 & kOnes) != 0;
    if (weight.layout == WordFormat::Layout::kGptqLessOne && has_wrapped)
      weight.tensors.refuse("GPTQ's first format with a zero point that has wrapped around");
    if (weight.layout == WordFormat::Layout::kGptqLessOne ||
        weight.layout == WordFormat::Layout::kGptqWordLessOnes)
      word += kOnes;
  }
  const std::uint64_t width = matrix.shape(weight.rows, weight.groups)[1];
  std::vector<std::uint8_t> points(weight.rows * weight.groups);
  for (std::uint64_t index = 0; index < points.size(); ++index)
    points[index] = matrix.code_at(words, width, index / weight.groups, index % weight.groups);
  if (std::ranges::count(points, four_bit::kMiddleCode) == std::ssize(points)) points.clear();
  return points;
}

HostWeight read(const Int4Weight& stored, DType dtype) {
  const PackedTensors& tensors = stored.tensors;
  HostWeight weight = empty_weight(tensors.name(), {stored.rows, stored.columns});
  weight.kind = {stored.recipe};
  const std::string scale_type = tensors.info(stored.scales).dtype;
  if (scale_type != "F32")
    weight.scale_type = scale_type == "F16" ? WideType::kFloat16 : WideType::kBFloat16;
  weight.scales = tensors.read<std::uint8_t>(stored.scales);
  if (stored.codes.has_inputs_first) {
    weight.scales =
        transposed(weight.scales, {static_cast<std::int64_t>(stored.groups), weight.rows},
                   fp8::bytes_of(weight.scale_type));
  }
  weight.secondary = read_zero_points(stored);

  const std::vector<std::int32_t> order = read_order(stored);
  if (!std::ranges::is_sorted(order)) weight.column_order = order;
  const Words words = tensors.read<std::uint32_t>(stored.codes.name);
  const std::uint64_t width = stored.codes.shape(stored.rows, stored.columns)[1];
  weight.bytes.resize(stored.rows * stored.columns / 2);
  for (std::uint64_t row = 0; row < stored.rows; ++row) {
    const auto code = [&](std::uint64_t place) {
      return stored.codes.code_at(words, width, row, order[place]);
    };
    for (std::uint64_t place = 0; place < stored.columns; place += 2)
      weight.bytes[(row * stored.columns + place) / 2] = code(place) | code(place + 1) << 4;
  }
  tensors.require_finite(weight, dtype);
  return weight;
}

}  // namespace

std::optional<StoredWeight> find_int4(TensorStore& store, const std::string& name,
                                      const WordFormat& format) {
  const PackedTensors tensors(store, name);
  const bool is_compressed = tensors.info(name + "_packed").dtype == "I32";
  if (!is_compressed && !store.contains(stem_of(name) + "qweight")) return std::nullopt;
  Int4Weight weight = is_compressed ? open_compressed(tensors) : open_qweight(tensors, format);
  const auto [rows, columns, groups] = std::tuple(weight.rows, weight.columns, weight.groups);
  tensors.require(weight.codes.name, {"I32"}, weight.codes.shape(rows, columns));
  tensors.require(weight.scales, {"F16", "BF16", "F32"},
                  is_compressed ? Sizes{rows, groups} : Sizes{groups, rows});
  if (weight.has(weight.zero_points.name))
    tensors.require(weight.zero_points.name, {"I32"}, weight.zero_points.shape(rows, groups));
  if (weight.has(weight.group_index)) tensors.require(weight.group_index, {"I32"}, {columns});
  weight.recipe = recipe_of(weight);

  std::vector names{weight.codes.name, weight.scales, weight.zero_points.name, weight.group_index,
                    name + "_shape"};
  // AutoGPTQ saves a bias of zeros for a layer that has none.
  const std::string bias = stem_of(name) + "bias";
  if (weight.has(bias) && std::ranges::all_of(tensors.read<char>(bias), std::logical_not()))
    names.push_back(bias);
  return StoredWeight{{rows, columns},
                      names,
                      std::nullopt,
                      [weight](DType dtype) { return read(weight, dtype); },
                      tensors.info(weight.scales).dtype == "F16"};
}

}  // namespace tilepipe::checkpoint
