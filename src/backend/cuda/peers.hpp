// What one GPU or process can do with another's memory. No CUDA types appear here.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>

#include "core/passes.hpp"

namespace tilepipe::gpu {

/// In rising order.
enum class Reach : std::uint8_t { kNone, kNoAtomics, kSomeAtomics, kFull };

using Uuid = std::array<char, 16>;
using IpcHandle = std::array<char, 64>;

Uuid uuid_of(int ordinal);
/// Nothing if this process cannot see the GPU.
std::optional<int> find_by_uuid(const Uuid& uuid);

Reach reach_of(int from, int to);
/// For a GPU that CUDA_VISIBLE_DEVICES hides. CUDA IPC reaches it all the same.
Reach reach_by_uuid(const Uuid& from, const Uuid& to);
void enable_peer_access(int from, int to);
/// Pool and virtual memory stay out of the peers' reach even once their access is enabled.
bool is_open_to_peers(const void* data);

/// `data` is the start of an allocation.
IpcHandle export_memory(int ordinal, void* data);
std::shared_ptr<void> import_memory(int ordinal, const IpcHandle& handle);

/// Works without peer access, through the host. Both matrices have contiguous rows.
void copy_by_driver(const Copy& copy, CUstream_st* stream);

}  // namespace tilepipe::gpu
