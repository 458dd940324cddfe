// The few functions of NCCL 2 that tilepipe uses, declared here so that building needs no NCCL.
#pragma once

#include <cstddef>
#include <string_view>

#include "backend/cuda/nccl.hpp"

namespace tilepipe::gpu {

struct NcclCommunicator;

enum class NcclStatus : int { kSuccess = 0 };
enum class NcclType : int { kFloat16 = 6, kFloat32 = 7, kBFloat16 = 9 };
enum class NcclOperation : int { kSum = 0, kMax = 2 };

struct NcclLibrary {
  const char* (*status_string)(NcclStatus);
  const char* (*last_error)(NcclCommunicator*);
  NcclStatus (*make_id)(NcclId*);
  NcclStatus (*init_rank)(NcclCommunicator**, int size, NcclId, int rank);
  NcclStatus (*destroy)(NcclCommunicator*);
  NcclStatus (*abort)(NcclCommunicator*);
  NcclStatus (*all_reduce)(const void*, void*, std::size_t count, NcclType, NcclOperation,
                           NcclCommunicator*, CUstream_st*);
};

/// Throws DeviceError if the library cannot be found.
const NcclLibrary& nccl_library();

/// Throws DeviceError, which names `action`, unless the status is success.
void require(NcclStatus status, std::string_view action);

}  // namespace tilepipe::gpu
