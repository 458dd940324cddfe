// The JSON header of a safetensors file, and every rule that the format sets for it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace tilepipe::checkpoint {

struct TensorInfo {
  std::string dtype;  ///< As the file spells it, such as "BF16".
  std::vector<std::uint64_t> shape;
  /// Bytes from the end of the header.
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
};

using TensorTable = std::map<std::string, TensorInfo, std::less<>>;

/// Throws FileError, which names `path`, unless the tensors cover the `data_bytes` that follow the
/// header exactly.
TensorTable parse_safetensors_header(const std::filesystem::path& path, std::string_view header,
                                     std::uint64_t data_bytes);

}  // namespace tilepipe::checkpoint
