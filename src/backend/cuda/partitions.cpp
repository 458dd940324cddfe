#include <map>
#include <mutex>

#include "backend/cuda/driver.hpp"
#include "backend/processor.hpp"
#include "core/refuse.hpp"
#include "tilepipe/devices.hpp"

namespace tilepipe {

struct Partition::State {
  int gpu = 0;
  int index = 0;
  int sms = 0;
  CUgreenCtx context = nullptr;
  /// A green context serves one host thread at a time.
  mutable std::mutex mutex = {};
};

int Partition::gpu() const {
  return state_->gpu;
}

int Partition::index() const {
  return state_->index;
}

int Partition::sms() const {
  return state_->sms;
}

namespace {

/// The `count` largest equal groups of SMs that the driver grants, or none. Ignoring co-scheduling
/// would give 2 x 66 SMs of an H100 rather than 2 x 64, but cuBLASLt's clusters then fail to
/// launch.
std::vector<CUdevResource> split_sms(CUdevice device, unsigned count) {
  CUdevResource all{};
  gpu::require(
      TILEPIPE_DRIVER(cuDeviceGetDevResource, 12040)(device, &all, CU_DEV_RESOURCE_TYPE_SM),
      "listing a GPU's SMs");
  // The driver rounds a size up to what the hardware allows, and then makes fewer groups or none.
  for (unsigned size = all.sm.smCount / count; size > 0; --size) {
    std::vector<CUdevResource> groups(count);
    CUdevResource rest{};
    unsigned made = count;
    const CUresult status = TILEPIPE_DRIVER(cuDevSmResourceSplitByCount, 12040)(
        groups.data(), &made, &all, &rest, 0, size);
    if (status == CUDA_ERROR_INVALID_RESOURCE_CONFIGURATION || status == CUDA_ERROR_INVALID_VALUE) {
      continue;
    }
    gpu::require(status, "splitting a GPU's SMs");
    if (made == count) return groups;
  }
  return {};
}

CUgreenCtx make_green_context(CUdevice device, CUdevResource& group) {
  CUdevResourceDesc description = nullptr;
  gpu::require(TILEPIPE_DRIVER(cuDevResourceGenerateDesc, 12040)(&description, &group, 1),
               "describing a partition");
  CUgreenCtx context = nullptr;
  gpu::require(TILEPIPE_DRIVER(cuGreenCtxCreate, 12040)(&context, description, device,
                                                        CU_GREEN_CTX_DEFAULT_STREAM),
               "creating a partition");
  return context;
}

std::vector<Partition> make_partitions(int count, int ordinal) {
  const gpu::CurrentDevice current(ordinal);
  const gpu::RelaxedCapture relaxed;

  gpu::require(cudaInitDevice(ordinal, 0, 0), "starting a GPU");
  CUdevice device = 0;
  gpu::require(TILEPIPE_DRIVER(cuDeviceGet, 2000)(&device, ordinal), "finding a GPU");
  std::vector<Partition> made;
  for (CUdevResource& group : split_sms(device, count)) {
    auto state = std::make_shared<Partition::State>();
    state->gpu = ordinal;
    state->index = static_cast<int>(made.size());
    state->sms = static_cast<int>(group.sm.smCount);
    state->context = make_green_context(device, group);
    made.emplace_back(std::move(state));
  }
  return made;
}

}  // namespace

std::shared_ptr<CUstream_st> Partition::make_stream() const {
  const auto destroy = TILEPIPE_DRIVER(cuStreamDestroy, 4000);
  CUstream stream = nullptr;
  {
    const gpu::CurrentDevice current(state_->gpu);
    const gpu::RelaxedCapture relaxed;
    const std::scoped_lock lock(state_->mutex);
    gpu::require(TILEPIPE_DRIVER(cuGreenCtxStreamCreate, 12050)(&stream, state_->context,
                                                                CU_STREAM_NON_BLOCKING, 0),
                 "creating a partition's stream");
  }

  return {stream, [destroy, state = state_](CUstream unused) {
            if (gpu::is_forked_child()) return;
            const std::scoped_lock lock(state->mutex);
            destroy(unused);
          }};
}

std::vector<Partition> gpu::split(int count, int gpu) {
  const gpu::Properties& card = gpu::properties(gpu);
  // They last as long as the process: a graph may still name their contexts, and destroying one
  // does not give back all of its memory.
  static std::mutex mutex;
  static auto* const splits = new std::map<std::pair<int, int>, std::vector<Partition>>;
  const std::scoped_lock lock(mutex);
  std::vector<Partition>& made = (*splits)[{gpu, count}];
  if (made.empty()) made = make_partitions(count, gpu);
  if (made.empty()) {
    refuse("partitions", "count is {}, but the {} SMs of GPU {} ({}) do not split into so many",
           count, card.sms, gpu, card.name);
  }
  return made;
}

}  // namespace tilepipe
