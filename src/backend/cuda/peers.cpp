#include "backend/cuda/peers.hpp"

#include <bit>

#include "backend/cuda/driver.hpp"
#include "backend/gpus.hpp"

namespace tilepipe::gpu {

Uuid uuid_of(int ordinal) {
  cudaDeviceProp card{};
  require(cudaGetDeviceProperties(&card, ordinal), "identifying a GPU");
  return std::bit_cast<Uuid>(card.uuid);
}

std::optional<int> find_by_uuid(const Uuid& uuid) {
  for (int ordinal = 0; ordinal < count(); ++ordinal) {
    if (uuid_of(ordinal) == uuid) return ordinal;
  }
  return std::nullopt;
}

Reach reach_of(int from, int to) {
  if (from == to) return Reach::kFull;
  const auto has = [&](cudaDeviceP2PAttr attribute) {
    int value = 0;
    require(cudaDeviceGetP2PAttribute(&value, attribute, from, to), "asking about peer access");
    return value != 0;
  };
  if (!has(cudaDevP2PAttrAccessSupported)) return Reach::kNone;
  if (has(cudaDevP2PAttrNativeAtomicSupported)) return Reach::kFull;
  return has(cudaDevP2PAttrOnlyPartialNativeAtomicSupported) ? Reach::kSomeAtomics
                                                             : Reach::kNoAtomics;
}

void enable_peer_access(int from, int to) {
  if (from == to) return;
  const CurrentDevice current(from);
  const cudaError_t status = cudaDeviceEnablePeerAccess(to, 0);
  if (status != cudaErrorPeerAccessAlreadyEnabled) return require(status, "enabling peer access");
  cudaGetLastError();
}

bool is_open_to_peers(const void* data) {
  std::uint64_t is_plain = 0;  // Wide enough for whichever boolean the driver writes.
  const CUresult status = TILEPIPE_DRIVER(cuPointerGetAttribute, 4000)(
      &is_plain, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
      reinterpret_cast<CUdeviceptr>(data));
  return status == CUDA_SUCCESS && is_plain != 0;
}

IpcHandle export_memory(int ordinal, void* data) {
  const CurrentDevice current(ordinal);
  cudaIpcMemHandle_t handle{};
  require(cudaIpcGetMemHandle(&handle, data), "sharing memory with another process");
  return std::bit_cast<IpcHandle>(handle);
}

std::shared_ptr<void> import_memory(int ordinal, const IpcHandle& handle) {
  const CurrentDevice current(ordinal);
  void* data = nullptr;
  require(cudaIpcOpenMemHandle(&data, std::bit_cast<cudaIpcMemHandle_t>(handle),
                               cudaIpcMemLazyEnablePeerAccess),
          "opening another process's memory");
  return {data, [ordinal](void* mapping) {
            release_on(ordinal, [mapping] { cudaIpcCloseMemHandle(mapping); });
          }};
}

void copy_by_driver(const Copy& copy, CUstream_st* stream) {
  const auto& [source, target, element_bytes] = copy;
  if (source.row_stride == target.columns && target.row_stride == target.columns) {
    return require(
        cudaMemcpyAsync(target.data, source.data, target.rows * target.columns * element_bytes,
                        cudaMemcpyDefault, stream),
        "copying between GPUs");
  }
  require(cudaMemcpy2DAsync(target.data, target.row_stride * element_bytes, source.data,
                            source.row_stride * element_bytes, target.columns * element_bytes,
                            target.rows, cudaMemcpyDefault, stream),
          "copying between GPUs");
}

}  // namespace tilepipe::gpu
