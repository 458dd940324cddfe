// The one description of each weight format, and of each main loop that multiplies weights, for the
// host and for a GPU. Other code asks these tables for a property and never compares names.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "core/arithmetic.hpp"
#include "core/enumerators.hpp"
#include "tilepipe/scales.hpp"

namespace tilepipe {

/// How a layer multiplies. A launch has one main loop, and formats that share it share their plans.
enum class MainLoop : std::uint8_t {
  k16Bit,
  kFp8,    ///< FP8 tensor cores. The accumulator is scaled after each K block.
  kMxfp8,  ///< The weights are widened exactly in registers, for the 16-bit tensor cores.
  k4Bit,   ///< The same for 4-bit codes.
};

/// What the tensor cores take as the layer's input.
enum class ActivationType : std::uint8_t {
  k16Bit,  ///< The call's DType.
  kE4M3,   ///< With TokenScales, from a row pass or from the epilogue of the layer before.
};

/// Whether a plan gives the weights the fixed side of a tile, and the tokens its width.
enum class Swapping : std::uint8_t { kOptional, kNever, kAlways };

struct MainLoopTraits {
  const char* name = nullptr;   ///< The tuning cache stores it.
  const char* label = nullptr;  ///< For sentences.
  int weight_bits = 0;
  /// The step along K, in values.
  int block_k = 0;
  ActivationType activation_type = ActivationType::k16Bit;
  Swapping swapping = Swapping::kOptional;
  /// The widest tile whose accumulators fit in registers beside what else the loop keeps there.
  int max_tile_width = 0;
  /// If not zero, so many weight rows of a tile take one scale in each K block.
  int rows_per_scale = 0;
  /// The format that stands for the loop in checks and timings on random weights, if it has any.
  Recipe typical_recipe = {};

  /// The weights come with scales.
  [[nodiscard]] constexpr bool is_quantized() const { return weight_bits < 16; }
  /// So a first layer needs a row pass even without a norm.
  [[nodiscard]] constexpr bool quantizes_activations() const {
    return activation_type != ActivationType::k16Bit;
  }
  /// The weights reach the tensor cores through registers.
  [[nodiscard]] constexpr bool widens_weights() const {
    return weight_bits < 8 * activation_bytes();
  }
  [[nodiscard]] constexpr int activation_bytes() const { return quantizes_activations() ? 1 : 2; }
  /// The size of an element of a weight's view. Narrower values are packed into bytes.
  [[nodiscard]] constexpr int storage_bytes() const { return ceil_div(weight_bits, 8); }
  [[nodiscard]] constexpr int values_per_element() const { return ceil_div(8, weight_bits); }
  [[nodiscard]] constexpr std::int64_t weight_bytes(std::int64_t values) const {
    return ceil_div(values * weight_bits, 8);
  }
  /// One token's part of a K block.
  [[nodiscard]] constexpr int token_row_bytes() const { return block_k * activation_bytes(); }
  /// One weight row's part of a K block.
  [[nodiscard]] constexpr int weight_row_bytes() const { return block_k * weight_bits / 8; }
};

TILEPIPE_HOST_DEVICE constexpr MainLoopTraits traits(MainLoop loop) {
  switch (loop) {
    case MainLoop::k16Bit:
      return {.name = "16bit",
              .label = "16-bit",
              .weight_bits = 16,
              .block_k = 64,
              .max_tile_width = 256};
    case MainLoop::kFp8:
      return {.name = "fp8",
              .label = "FP8",
              .weight_bits = 8,
              .block_k = 128,
              .activation_type = ActivationType::kE4M3,
              .swapping = Swapping::kNever,
              .max_tile_width = 256,
              .rows_per_scale = 64,
              .typical_recipe = Recipe::kFp8Block};
    case MainLoop::kMxfp8:
      return {.name = "mxfp8",
              .label = "MXFP8",
              .weight_bits = 8,
              .block_k = 128,
              .swapping = Swapping::kAlways,
              .max_tile_width = 128,
              .typical_recipe = Recipe::kMxfp8};
    case MainLoop::k4Bit:
      return {.name = "4bit",
              .label = "4-bit",
              .weight_bits = 4,
              .block_k = 128,
              .swapping = Swapping::kAlways,
              .max_tile_width = 256,
              .typical_recipe = Recipe::kInt4};
  }
  return {};
}

enum class ScaleType : std::uint8_t {
  kFloat32,
  kE8M0,  ///< One byte, which stands for 2^(byte - 127).
  kE4M3,
  kWide,  ///< As ConstScales::scale_type says.
};

enum class CodeType : std::uint8_t { kFp8, kInteger, kE2M1 };

/// As the side of a block: all of the matrix. No size reaches it.
inline constexpr std::int64_t kWhole = std::int64_t{1} << 31;

struct FormatTraits {
  const char* name = nullptr;
  int bits = 0;  ///< Of one value.
  CodeType code_type = CodeType::kFp8;
  /// The values that share a scale. Both sides are powers of two.
  std::int64_t block_rows = kWhole;
  std::int64_t block_columns = kWhole;
  ScaleType scale_type = ScaleType::kFloat32;
  /// Each block may have an offset beside its scale.
  bool has_zero_points = false;
  /// An FP32 number for the matrix, or for each row, multiplies the scales of its blocks.
  bool has_global_scale = false;
  MainLoop main_loop = MainLoop::k16Bit;

  [[nodiscard]] constexpr int scale_bytes(WideType wide = WideType::kFloat32) const {
    if (scale_type == ScaleType::kE8M0 || scale_type == ScaleType::kE4M3) return 1;
    return wide == WideType::kFloat32 ? 4 : 2;
  }
  [[nodiscard]] constexpr int secondary_bytes() const { return has_global_scale ? 4 : 1; }
  [[nodiscard]] constexpr int values_per_byte() const { return bits == 4 ? 2 : 1; }
  [[nodiscard]] constexpr int row_shift() const {
    return std::countr_zero<std::uint64_t>(block_rows);
  }
  [[nodiscard]] constexpr int column_shift() const {
    return std::countr_zero<std::uint64_t>(block_columns);
  }
  /// One scale serves the whole matrix.
  [[nodiscard]] constexpr bool is_per_tensor() const {
    return block_rows == kWhole && block_columns == kWhole;
  }
  /// Each row has one scale, which can wait until the epilogue.
  [[nodiscard]] constexpr bool is_per_row() const {
    return block_rows == 1 && block_columns == kWhole;
  }
  /// quantize() can give the transpose too, which needs blocks of its own.
  [[nodiscard]] constexpr bool has_transpose() const {
    return bits == 8 && scale_type == ScaleType::kE8M0;
  }
};

TILEPIPE_HOST_DEVICE constexpr FormatTraits int4_format(const char* name, std::int64_t group_size) {
  return {.name = name,
          .bits = 4,
          .code_type = CodeType::kInteger,
          .block_rows = 1,
          .block_columns = group_size,
          .scale_type = ScaleType::kWide,
          .has_zero_points = true,
          .main_loop = MainLoop::k4Bit};
}

TILEPIPE_HOST_DEVICE constexpr FormatTraits traits(Recipe recipe) {
  switch (recipe) {
    case Recipe::kFp8Tensor: return {.name = "fp8_tensor", .bits = 8, .main_loop = MainLoop::kFp8};
    case Recipe::kFp8Row:
      return {.name = "fp8_row", .bits = 8, .block_rows = 1, .main_loop = MainLoop::kFp8};
    case Recipe::kFp8Block:
      return {.name = "fp8_block",
              .bits = 8,
              .block_rows = 128,
              .block_columns = 128,
              .main_loop = MainLoop::kFp8};
    case Recipe::kMxfp8:
      return {.name = "mxfp8",
              .bits = 8,
              .block_rows = 1,
              .block_columns = 32,
              .scale_type = ScaleType::kE8M0,
              .main_loop = MainLoop::kMxfp8};
    case Recipe::kInt4: return int4_format("int4", 128);
    case Recipe::kInt4Group64: return int4_format("int4_g64", 64);
    case Recipe::kInt4Group32: return int4_format("int4_g32", 32);
    case Recipe::kInt4Row: return int4_format("int4_row", kWhole);
    case Recipe::kMxfp4:
      return {.name = "mxfp4",
              .bits = 4,
              .code_type = CodeType::kE2M1,
              .block_rows = 1,
              .block_columns = 32,
              .scale_type = ScaleType::kE8M0,
              .main_loop = MainLoop::k4Bit};
    case Recipe::kNvfp4:
      return {.name = "nvfp4",
              .bits = 4,
              .code_type = CodeType::kE2M1,
              .block_rows = 1,
              .block_columns = 16,
              .scale_type = ScaleType::kE4M3,
              .has_global_scale = true,
              .main_loop = MainLoop::k4Bit};
  }
  return {};
}

inline constexpr auto kMainLoops = enumerators<MainLoop>();
inline constexpr auto kRecipes = enumerators<Recipe>();

/// A main loop is written for the blocks of its typical format. One that scales the accumulator
/// also takes blocks that span a whole side, and a scale for each row. The 4-bit loop takes any
/// group of one row that is no narrower than a matrix instruction.
constexpr bool fits_its_main_loop(Recipe recipe) {
  const FormatTraits format = traits(recipe);
  if (format.main_loop == MainLoop::k4Bit)
    return format.bits == 4 && format.block_rows == 1 && format.block_columns >= 16;
  const MainLoopTraits loop = traits(format.main_loop);
  const FormatTraits typical = traits(loop.typical_recipe);
  const auto fits = [&](std::int64_t side, std::int64_t typical_side) {
    return side == typical_side || (side == kWhole && !loop.widens_weights());
  };
  return format.bits == loop.weight_bits && format.scale_type == typical.scale_type &&
         fits(format.block_columns, typical.block_columns) &&
         (fits(format.block_rows, typical.block_rows) || format.is_per_row());
}
static_assert(std::ranges::all_of(kRecipes, fits_its_main_loop));

}  // namespace tilepipe
