#pragma once

#include <cstddef>
#include <filesystem>
#include <initializer_list>
#include <span>

#include "checkpoint/input_file.hpp"

namespace tilepipe::checkpoint {

/// A file that is written whole or not at all: the new contents are renamed over the old. Symbolic
/// links are followed, and permissions are kept. A pipe, a device or "-" (standard output) cannot
/// be replaced, and is written directly.
class OutputFile {
 public:
  using Pieces = std::initializer_list<std::span<const std::byte>>;

  /// Changes nothing on disk. Throws FileError if a write could not succeed.
  explicit OutputFile(std::filesystem::path path);

  [[nodiscard]] bool is_standard_output() const { return standard_output_; }

  /// Makes the pieces, one after the other, the file's contents. Throws FileError.
  void write(Pieces pieces) const;

 private:
  std::filesystem::path path_;
  std::filesystem::path target_;  ///< Where the links lead.
  bool standard_output_ = false;
  File stream_{nullptr, std::fclose};  ///< Open only if the destination is written directly.
};

/// Whether both paths lead to one file, which need not exist yet.
bool same_destination(const std::filesystem::path& first, const std::filesystem::path& second);

}  // namespace tilepipe::checkpoint
