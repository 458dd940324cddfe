#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/input_file.hpp"
#include "checkpoint/stored_float.hpp"
#include "tilepipe/types.hpp"

namespace tilepipe::checkpoint {

struct TensorInfo {
  std::string dtype;  ///< As the file spells it, such as "BF16".
  std::vector<std::uint64_t> shape;
  /// Bytes from the end of the header.
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
};

using TensorTable = std::map<std::string, TensorInfo, std::less<>>;

/// One safetensors file. Opening it checks the whole header and reads no tensor. Every method
/// throws FileError.
class SafetensorsFile {
 public:
  explicit SafetensorsFile(const std::filesystem::path& path);

  [[nodiscard]] const std::filesystem::path& path() const { return file_.path(); }
  [[nodiscard]] const TensorTable& tensors() const { return tensors_; }
  [[nodiscard]] const TensorInfo& info(std::string_view name) const;

  /// Refuses a tensor that is not BF16, F16 or F32.
  StoredFloat require_float(std::string_view name) const;
  /// Reads a BF16, F16 or F32 tensor, rounded to `dtype`. Refuses a value that is not finite in it.
  std::vector<std::uint16_t> read(std::string_view name, DType dtype);
  /// Up to `most` of a tensor's bytes as they lie, from an offset within it.
  std::string read_bytes(std::string_view name, std::uint64_t offset = 0,
                         std::uint64_t most = UINT64_MAX);

 private:
  InputFile file_;
  std::uint64_t data_start_ = 0;
  TensorTable tensors_;
};

}  // namespace tilepipe::checkpoint
