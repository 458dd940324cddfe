#pragma once

#include <filesystem>

namespace tilepipe::checkpoint {

/// Each weight's tensors tell its format, so layers may differ. This throws FileError for what only
/// the config shows: an unknown method, rotations, and other sizes of FP8 blocks.
void refuse_hidden_quantization(const std::filesystem::path& folder);

}  // namespace tilepipe::checkpoint
