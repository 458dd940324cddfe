// CUDA leaves it undefined to free exported memory while another process has it open. Ranks drop
// their blocks at different times, and a destructor must not wait. So each importer counts itself
// off once it has closed the memory, and until all have, the exporter keeps it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace tilepipe {

/// The count lies in shared host memory, which starts as zero. In the exported memory itself, it
/// could only be moved before closing.
inline constexpr std::size_t kCloseCountBytes = sizeof(std::uint32_t);

/// Stands in for `memory`, and frees it no sooner than all importers have counted themselves off.
std::shared_ptr<void> hold_exported(std::shared_ptr<void> memory, std::shared_ptr<void> count,
                                    int importers);

/// Stands in for `mapping`, which must have no other owner. It closes that, and then moves `count`.
std::shared_ptr<void> hold_imported(std::shared_ptr<void> mapping, std::shared_ptr<void> count);

/// Frees the memory that only importers held back, and no longer do. Dropping exported memory calls
/// it too.
void free_closed_exports();

}  // namespace tilepipe
