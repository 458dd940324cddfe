// All-reduces by NCCL, which is loaded on first use. No CUDA types appear here. The
// functions throw DeviceError with NCCL's reason.
#pragma once

#include <array>
#include <memory>
#include <optional>

#include "plan/rank_barrier.hpp"

struct CUstream_st;  // NOLINT(readability-identifier-naming): what cudaStream_t points to.

namespace tilepipe::gpu {

using NcclId = std::array<char, 128>;

/// One rank's communicator. The GPUs of one process do without NCCL, since one thread that launches
/// a graph of its kernels on several GPUs can deadlock.
class Nccl;

/// Loads the library. One rank makes the id that all then connect with.
NcclId prepare_nccl(bool makes_id);
/// Blocks until all ranks have called it.
std::shared_ptr<Nccl> connect_ranks(const NcclId& id, int rank, int size, int ordinal);

/// A call between ranks notes its start and end here. If it takes too long, a thread aborts the
/// communicator, and later all-reduces do nothing.
CollectiveWatch* watch_of(const Nccl& nccl);

/// 16-bit values are summed. Without a dtype they are floats, whose maxima are taken.
struct Reduced {
  void* data;
  std::size_t count;
  std::optional<DType> dtype;
};

void all_reduce(Nccl& nccl, const Reduced& values, CUstream_st* stream);

}  // namespace tilepipe::gpu
