#pragma once

#include <filesystem>
#include <stdexcept>
#include <string>

namespace tilepipe::checkpoint {

/// A file cannot be read or written, or does not hold what it should. The text is one line that
/// names the file and the cause.
class FileError : public std::runtime_error {
 public:
  FileError(const std::filesystem::path& path, const std::string& cause)
      : std::runtime_error(printable((path.empty() ? "''" : path.string()) + ": " + cause)) {}

 private:
  /// Messages quote files, whose bytes must not break the line or steer the terminal.
  static std::string printable(std::string text) {
    for (char& letter : text) {
      if (static_cast<unsigned char>(letter) < ' ') letter = '?';
    }
    return text;
  }
};

}  // namespace tilepipe::checkpoint
