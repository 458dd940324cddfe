#include "runtime/tuning_cache.hpp"

#include <fmt/format.h>

#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <mutex>
#include <random>
#include <system_error>

#include "backend/backend.hpp"
#include "runtime/tuning_entry.hpp"
#include "tilepipe/errors.hpp"

namespace tilepipe {
namespace {

namespace fs = std::filesystem;

/// An entry takes a few kilobytes at most.
constexpr std::uintmax_t kMaxEntryBytes = 1 << 16;

bool serves(const CacheEntry& entry, const gpu::Properties& card, DType dtype,
            const ExpertShape& shape, Kernel kernel) {
  return entry.kernel == kernel && entry.dtype == dtype && entry.shape == shape &&
         entry.gpu.sms == card.sms && entry.gpu.compute_capability == card.compute_capability &&
         entry.gpu.name == card.name;
}

Kernel owner_of(const gpu::Properties& card, Kernel asked) {
  return asked == Kernel::kDecode ? asked : backend_of(card, asked).kernel;
}

/// The directory may hold other files too.
bool is_named_as_entry(const fs::path& path) {
  const std::string stem = path.stem();
  const std::size_t after_version = stem.find_first_not_of("0123456789", 1);
  return path.extension() == ".json" && stem.starts_with('v') && after_version > 1 &&
         after_version < stem.size() && stem[after_version] == '-';
}

/// Throws as parse_entry() does.
CacheEntry load_entry(const fs::path& path) {
  // file_size() fails for a pipe or a device, which a read could block on.
  std::error_code error;
  if (fs::file_size(path, error) > kMaxEntryBytes || error) throw InvalidArgument("is damaged");
  std::ifstream file(path, std::ios::binary);
  if (!file) throw InvalidArgument("cannot be read");
  std::string text;
  std::getline(file, text, '\0');
  CacheEntry entry = parse_entry(text);
  // A copy under another name would shadow every later winner for its problem.
  if (const std::string own = file_name(entry); own != path.filename()) {
    throw InvalidArgument("must be named " + own);
  }
  return entry;
}

/// Readers see the old file or the new one, never a part. Of several writers, the last one wins.
std::error_code write_atomically(const fs::path& path, std::string_view text) {
  // Process ids repeat across the containers and machines that may share the directory.
  std::random_device random;
  const fs::path temporary = fmt::format("{}.{:08x}{:08x}.tmp", path.string(), random(), random());

  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  if (error) return error;
  errno = 0;
  std::ofstream file(temporary, std::ios::binary);
  file << text;
  file.close();
  if (file) {
    fs::rename(temporary, path, error);
  } else {
    error.assign(errno != 0 ? errno : EIO, std::generic_category());
  }
  std::error_code ignored;
  if (error) fs::remove(temporary, ignored);
  return error;
}

fs::path path_in_variable(const char* variable) {
  const char* value = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe): we never set one.
  return value == nullptr ? "" : value;
}

}  // namespace

TuningCache::TuningCache(fs::path directory) : directory_(std::move(directory)) {
  std::error_code error;
  // The process may change its working directory before it saves.
  if (!directory_.empty()) directory_ = fs::absolute(directory_, error);
  for (const fs::path& file : cache_files(directory_)) {
    try {
      remember(load_entry(file));
    } catch (const InvalidArgument& flaw) {
      skipped_.push_back(fmt::format("{} {}", file.string(), flaw.what()));
    }
  }
}

std::optional<Tuned> TuningCache::find(const gpu::Properties& gpu, DType dtype,
                                       const ExpertShape& shape, Kernel asked) const {
  const std::shared_lock lock(mutex_);
  if (winners_.empty()) return std::nullopt;
  const auto found = winners_.find(shape.chain);
  if (found == winners_.end()) return std::nullopt;
  for (const CacheEntry& winner : found->second) {
    if (serves(winner, gpu, dtype, shape, owner_of(gpu, asked))) return winner.tuned;
  }
  return std::nullopt;
}

TuningCache::Saved TuningCache::save(const gpu::Properties& gpu, DType dtype,
                                     const ExpertShape& shape, const Tuned& tuned, Kernel asked) {
  const CacheEntry entry{gpu, dtype, shape, tuned, owner_of(gpu, asked)};
  remember(entry);
  if (directory_.empty()) return {{}, "there is no cache directory; set TILEPIPE_CACHE_DIR"};

  const fs::path file = directory_ / file_name(entry);
  if (const std::error_code error = write_atomically(file, to_text(entry))) {
    return {{}, fmt::format("cannot write to {}: {}", directory_.string(), error.message())};
  }
  return {file, {}};
}

void TuningCache::remember(const CacheEntry& winner) {
  const std::unique_lock lock(mutex_);
  std::vector<CacheEntry>& known = winners_[winner.shape.chain];
  std::erase_if(known, [&](const CacheEntry& old) {
    return serves(old, winner.gpu, winner.dtype, winner.shape, winner.kernel);
  });
  known.push_back(winner);
  ++revision_;
}

std::vector<fs::path> cache_files(const fs::path& directory) {
  std::vector<fs::path> files;
  std::error_code error;
  for (fs::directory_iterator file(directory, error), end; !error && file != end;
       file.increment(error)) {
    if (is_named_as_entry(file->path())) files.push_back(file->path());
  }
  return files;
}

fs::path cache_directory() {
  if (fs::path own = path_in_variable("TILEPIPE_CACHE_DIR"); !own.empty()) return own;
  if (const fs::path xdg = path_in_variable("XDG_CACHE_HOME"); xdg.is_absolute()) {
    return xdg / "tilepipe";
  }
  const fs::path home = path_in_variable("HOME");
  return home.empty() ? home : home / ".cache" / "tilepipe";
}

TuningCache& process_cache() {
  // Never destroyed: other threads may still make calls while the process exits.
  static auto* const cache = new TuningCache(cache_directory());
  return *cache;
}

std::optional<Tuned> find_tuned(const gpu::Properties& gpu, DType dtype, const ExpertShape& shape,
                                Kernel asked) noexcept {
  try {
    return process_cache().find(gpu, dtype, shape, asked);
  } catch (const std::exception&) {
    return std::nullopt;  // Out of memory while reading: the untuned plan still works.
  }
}

}  // namespace tilepipe
