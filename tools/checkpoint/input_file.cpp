#include "checkpoint/input_file.hpp"

#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <utility>

#include "checkpoint/file_error.hpp"

namespace tilepipe::checkpoint {
namespace {

constexpr std::uint64_t kLargestRead = 1 << 16;

[[noreturn]] void fail_with_errno(const std::filesystem::path& path) {
  const std::string reason = std::generic_category().message(errno);
  throw FileError(path, "cannot read: " + reason);
}

}  // namespace

InputFile::InputFile(std::filesystem::path path) : path_(std::move(path)) {
  std::error_code ignored;
  if (is_symlink(path_, ignored) && !exists(path_, ignored)) {
    throw FileError(path_, "is a symbolic link whose target is missing: " +
                               read_symlink(path_, ignored).string());
  }
  file_.reset(std::fopen(path_.c_str(), "re"));
  if (!file_) fail_with_errno(path_);
  std::setvbuf(file_.get(), nullptr, _IONBF, 0);  // Reads are large, and seeks are many.
}

std::string InputFile::read(std::uint64_t bytes) {
  std::string data;
  std::clearerr(file_.get());
  while (data.size() < bytes && std::feof(file_.get()) == 0) {
    const std::size_t filled = data.size();
    data.resize(filled + std::min(bytes - filled, kLargestRead));
    data.resize(filled + std::fread(&data[filled], 1, data.size() - filled, file_.get()));
    if (std::ferror(file_.get()) != 0) fail_with_errno(path_);
  }
  return data;
}

std::uint64_t InputFile::size() const {
  struct stat status = {};
  if (fstat(fileno(file_.get()), &status) != 0) fail_with_errno(path_);
  if (!S_ISREG(status.st_mode)) throw FileError(path_, "is not a regular file");
  return status.st_size;
}

void InputFile::seek(std::uint64_t offset) {
  if (fseeko(file_.get(), static_cast<off_t>(offset), SEEK_SET) < 0) fail_with_errno(path_);
}

void refuse_placeholder(const std::filesystem::path& path, std::string_view start) {
  if (start.empty()) throw FileError(path, "is empty, so it was truncated or never written");
  if (start.starts_with("version https://git-lfs")) {
    throw FileError(path, "is a Git LFS pointer, not the file itself; run `git lfs pull`");
  }
  if (start.starts_with("<!DOCTYPE") || start.starts_with("<!doctype") ||
      start.starts_with("<html")) {
    throw FileError(path, "is an HTML page, not the file itself; download it again");
  }
}

std::uint64_t little_endian(std::string_view bytes) {
  std::uint64_t value = 0;
  for (std::size_t index = 0; index < bytes.size(); ++index) {
    value |= std::uint64_t{static_cast<unsigned char>(bytes[index])} << (8 * index);
  }
  return value;
}

}  // namespace tilepipe::checkpoint
