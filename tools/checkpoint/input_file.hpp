#pragma once

#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

namespace tilepipe::checkpoint {

using File = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

/// A file that is read piece by piece. It is not mapped, so a file that shrinks while it is being
/// read gives an error and not a signal. Every method throws FileError.
class InputFile {
 public:
  explicit InputFile(std::filesystem::path path);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  /// The next `bytes`, or fewer at the end. Memory grows with what arrives, so a length from an
  /// untrusted header is safe to pass. It works on a pipe, unlike size() and seek().
  std::string read(std::uint64_t bytes);
  [[nodiscard]] std::uint64_t size() const;
  void seek(std::uint64_t offset);

 private:
  std::filesystem::path path_;
  File file_{nullptr, std::fclose};
};

/// Enough of a file's start for refuse_placeholder().
inline constexpr std::uint64_t kPlaceholderBytes = 64;

/// Throws FileError if `start` shows one of the things that a failed download leaves in a file's
/// place: nothing, a Git LFS pointer or a web page.
void refuse_placeholder(const std::filesystem::path& path, std::string_view start);

/// The little-endian unsigned integer in up to eight bytes.
std::uint64_t little_endian(std::string_view bytes);

}  // namespace tilepipe::checkpoint
