// The tuner's winners, kept in memory and as one small JSON file each.
#pragma once

#include <atomic>
#include <filesystem>
#include <optional>
#include <shared_mutex>
#include <string>
#include <unordered_map>
#include <variant>
#include <vector>

#include "backend/cuda/cublaslt_route.hpp"
#include "backend/gpus.hpp"
#include "core/experts.hpp"
#include "plan/plan.hpp"

namespace tilepipe {

/// What runs a chain on a GPU: our kernel with this plan, or cuBLASLt.
using Tuned = std::variant<Plan, gpu::CublasLtChoice>;

struct CacheEntry {
  gpu::Properties gpu;
  DType dtype = DType::kBFloat16;
  ExpertShape shape = {};  ///< With no experts, a chain.
  Tuned tuned = {};
  /// The kernel of ours that an untuned call takes: kDecode, kHopper or kPortable.
  Kernel kernel = Kernel::kHopper;
};

/// Any number of threads and processes may share a directory. No method touches CUDA.
class TuningCache {
 public:
  /// Reads every entry now. It skips what is unreadable, damaged, of another format version or
  /// not valid for its shape. With an empty path, winners are kept in memory only.
  explicit TuningCache(std::filesystem::path directory);

  [[nodiscard]] std::optional<Tuned> find(const gpu::Properties& gpu, DType dtype,
                                          const ChainShape& shape,
                                          Kernel asked = Kernel::kAuto) const {
    return find(gpu, dtype, ExpertShape{shape}, asked);
  }
  /// Here and in save(), a shape with no experts is a chain. Each of our kernels has winners of its
  /// own, and `asked` picks one as it does for a call.
  [[nodiscard]] std::optional<Tuned> find(const gpu::Properties& gpu, DType dtype,
                                          const ExpertShape& shape,
                                          Kernel asked = Kernel::kAuto) const;

  /// For each entry that was skipped, its file and why.
  [[nodiscard]] const std::vector<std::string>& skipped() const { return skipped_; }

  /// It grows whenever find() may give another answer.
  [[nodiscard]] std::uint64_t revision() const { return revision_; }

  struct Saved {
    std::filesystem::path file;  ///< Empty if it could not be written.
    std::string error;           ///< Why not.
  };
  /// find() returns the winner from now on, even if its file cannot be written.
  Saved save(const gpu::Properties& gpu, DType dtype, const ExpertShape& shape, const Tuned& tuned,
             Kernel asked = Kernel::kAuto);
  Saved save(const gpu::Properties& gpu, DType dtype, const ChainShape& shape, const Tuned& tuned,
             Kernel asked = Kernel::kAuto) {
    return save(gpu, dtype, ExpertShape{shape}, tuned, asked);
  }

 private:
  void remember(const CacheEntry& winner);

  std::filesystem::path directory_;
  std::vector<std::string> skipped_;
  mutable std::shared_mutex mutex_;
  std::unordered_map<ChainShape, std::vector<CacheEntry>, ChainShapeHash> winners_;
  std::atomic<std::uint64_t> revision_ = 0;
};

/// The files of a directory that are named as entries.
std::vector<std::filesystem::path> cache_files(const std::filesystem::path& directory);

/// $TILEPIPE_CACHE_DIR, else $XDG_CACHE_HOME/tilepipe, else ~/.cache/tilepipe, else empty.
std::filesystem::path cache_directory();

/// The cache that calls consult. The first use reads cache_directory().
TuningCache& process_cache();

/// A look-up in process_cache(). A plan that it returns has passed find_flaw().
std::optional<Tuned> find_tuned(const gpu::Properties& gpu, DType dtype, const ExpertShape& shape,
                                Kernel asked = Kernel::kAuto) noexcept;
inline std::optional<Tuned> find_tuned(const gpu::Properties& gpu, DType dtype,
                                       const ChainShape& shape,
                                       Kernel asked = Kernel::kAuto) noexcept {
  return find_tuned(gpu, dtype, ExpertShape{shape}, asked);
}

}  // namespace tilepipe
