#include "checkpoint/output_file.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <random>
#include <string>
#include <system_error>
#include <utility>

#include "checkpoint/file_error.hpp"

namespace tilepipe::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr int kMostLinks = 40;  // As in Linux.

void require(bool succeeded, const fs::path& path, const char* action = "cannot write") {
  if (succeeded) return;
  const std::string reason = std::generic_category().message(errno);
  throw FileError(path, action + (": " + reason));
}

/// /dev/stderr and /dev/fd/N lead here. The file behind such a link belongs to whoever opened it.
bool is_open_descriptor(const fs::path& path) {
  return path.native().starts_with("/proc/");
}

/// Unlike fs::canonical, this also follows a link to a file that does not exist yet.
fs::path follow_links(const fs::path& path) {
  if (path.empty()) throw FileError(path, "cannot write: the path is empty");
  fs::path target = fs::absolute(path == "-" ? "/dev/stdout" : path);
  for (int links = 0; links < kMostLinks; ++links) {
    std::error_code error;
    const fs::path folder = fs::canonical(target.parent_path(), error);
    if (error) throw FileError(path, "cannot write to its folder: " + error.message());
    target = folder / target.filename();
    if (is_open_descriptor(target) || !fs::is_symlink(target, error)) return target;
    target = folder / fs::read_symlink(target);
  }
  throw FileError(path, "cannot write: its symbolic links form a loop");
}

/// /dev/null never counts, since writers cannot spoil it for one another.
bool same_file(const struct stat& first, const struct stat& second) {
  struct stat null = {};
  if (stat("/dev/null", &null) == 0 && first.st_rdev == null.st_rdev) return false;
  return first.st_dev == second.st_dev && first.st_ino == second.st_ino;
}

bool leads_to_standard_output(const fs::path& path) {
  struct stat file = {};
  struct stat output = {};
  return stat(path.c_str(), &file) == 0 && fstat(STDOUT_FILENO, &output) == 0 &&
         same_file(file, output);
}

void write_all(const File& file, OutputFile::Pieces pieces, const fs::path& path) {
  for (const std::span<const std::byte> piece : pieces)
    require(piece.empty() || std::fwrite(piece.data(), piece.size(), 1, file.get()) == 1, path);
  require(std::fflush(file.get()) == 0, path);
}

}  // namespace

OutputFile::OutputFile(fs::path path) : path_(std::move(path)) {
  target_ = follow_links(path_);
  standard_output_ = path_ == "-" || leads_to_standard_output(target_);
  struct stat old = {};
  const bool exists = stat(target_.c_str(), &old) == 0;
  require(standard_output_ || exists || errno == ENOENT, path_);
  if (standard_output_ || is_open_descriptor(target_) || (exists && !S_ISREG(old.st_mode))) {
    stream_.reset(standard_output_ ? fdopen(dup(STDOUT_FILENO), "w")
                                   : std::fopen(target_.c_str(), "ae"));
    require(stream_ != nullptr, path_);
  } else {
    require(!exists || access(target_.c_str(), W_OK) == 0, path_);
    require(access(target_.parent_path().c_str(), W_OK | X_OK) == 0, path_,
            "cannot write to its folder");
  }
}

void OutputFile::write(Pieces pieces) const {
  if (stream_) return write_all(stream_, pieces, path_);
  const fs::path draft =
      target_.parent_path() / (".tilepipe-" + std::to_string(std::random_device()()));
  const File file(std::fopen(draft.c_str(), "wxe"), std::fclose);
  require(file != nullptr, path_);
  try {
    // Some file systems have no permissions, so a failure to copy them is not an error.
    if (struct stat old = {}; stat(target_.c_str(), &old) == 0) {
      fchmod(fileno(file.get()), old.st_mode & ACCESSPERMS);
    }
    write_all(file, pieces, path_);
    require(fsync(fileno(file.get())) == 0, path_);
    require(std::rename(draft.c_str(), target_.c_str()) == 0, path_);
  } catch (...) {
    unlink(draft.c_str());
    throw;
  }
}

bool same_destination(const fs::path& first, const fs::path& second) try {
  const fs::path first_target = follow_links(first);
  const fs::path second_target = follow_links(second);
  struct stat first_file = {};
  struct stat second_file = {};
  if (stat(first_target.c_str(), &first_file) != 0 ||
      stat(second_target.c_str(), &second_file) != 0) {
    return first_target == second_target;
  }
  return same_file(first_file, second_file);
} catch (const FileError&) {
  return false;  // One of them leads nowhere.
}

}  // namespace tilepipe::checkpoint
