#include "parallel/ipc_memory.hpp"

#include <unistd.h>

#include <atomic>
#include <list>
#include <mutex>
#include <utility>

namespace tilepipe {
namespace {

std::atomic_ref<std::uint32_t> closes_in(const std::shared_ptr<void>& count) {
  return std::atomic_ref(*static_cast<std::uint32_t*>(count.get()));
}

struct Export {
  std::shared_ptr<void> memory;
  std::shared_ptr<void> count;
  int importers;
};

/// Those that their exporter has dropped.
struct DroppedExports {
  std::mutex mutex;
  std::list<Export> exports;
};

DroppedExports& dropped_exports() {
  static auto* const ended = new DroppedExports;  // Exit must not free what a peer still has open.
  return *ended;
}

}  // namespace

std::shared_ptr<void> hold_exported(std::shared_ptr<void> memory, std::shared_ptr<void> count,
                                    int importers) {
  void* const data = memory.get();
  DroppedExports& ended = dropped_exports();
  // A list already, so that the deleter need not allocate.
  std::list<Export> exported{{std::move(memory), std::move(count), importers}};
  return {data, [&ended, exported = std::move(exported)](void* /*data*/) mutable {
            {
              const std::scoped_lock lock(ended.mutex);
              ended.exports.splice(ended.exports.end(), exported);
            }
            free_closed_exports();
          }};
}

std::shared_ptr<void> hold_imported(std::shared_ptr<void> mapping, std::shared_ptr<void> count) {
  void* const data = mapping.get();
  return {data, [mapping = std::move(mapping), count = std::move(count),
                 importer = getpid()](void* /*data*/) mutable {
            mapping.reset();
            if (getpid() == importer) ++closes_in(count);  // A forked child has opened nothing.
          }};
}

void free_closed_exports() {
  DroppedExports& ended = dropped_exports();
  std::list<Export> returned;  // Freeing waits for the GPU, so it comes after the lock's release.
  const std::scoped_lock lock(ended.mutex);
  for (auto next = ended.exports.begin(); next != ended.exports.end();) {
    const auto exported = next++;
    if (std::cmp_equal(closes_in(exported->count).load(), exported->importers)) {
      returned.splice(returned.end(), ended.exports, exported);
    }
  }
}

}  // namespace tilepipe
