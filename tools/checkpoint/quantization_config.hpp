#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

namespace tilepipe::checkpoint {

/// What the tensors called qweight and qzeros hold, which only the config tells.
struct WordFormat {
  enum class Layout : std::uint8_t {
    kUnknown,
    kAwq,
    kGptq,
    kGptqLessOne,       ///< The first format: each zero point is stored less one.
    kGptqWordLessOnes,  ///< The same from gptqmodel, which subtracts from whole words.
  };
  Layout layout = Layout::kUnknown;
  /// Of an unknown one, for the refusal of a layer that has it.
  std::string name = "a qweight whose method config.json does not name";
};

/// Each weight's tensors tell its format, so layers may differ. This throws FileError for what only
/// the config shows: an unknown method, rotations, and other sizes of FP8 blocks.
WordFormat read_quantization_config(const std::filesystem::path& folder);

}  // namespace tilepipe::checkpoint
