// Stands in for the CUDA back end in a build without the toolkit. It finds no GPU, so every call
// that names one is refused before it gets any further.
#include "backend/cuda/allocation.hpp"
#include "backend/cuda/backend.hpp"
#include "backend/cuda/graph_timer.hpp"
#include "backend/cuda/measuring.hpp"
#include "backend/cuda/peers.hpp"
#include "backend/cuda/streams.hpp"
#include "backend/gpus.hpp"
#include "backend/processor.hpp"
#include "backend/queues.hpp"
#include "tilepipe/errors.hpp"

// NOLINTBEGIN(readability-named-parameter,readability-convert-member-functions-to-static)
// clang-format off
namespace tilepipe {
namespace {

[[noreturn]] void no_gpu(int ordinal = 0) {
  gpu::properties(ordinal);  // It throws, and says why.
  throw DeviceError(gpu::why_unavailable());
}

}  // namespace

std::vector<Partition> gpu::split(int, int gpu) { no_gpu(gpu); }
int Partition::gpu() const { no_gpu(); }
int Partition::index() const { no_gpu(); }
int Partition::sms() const { no_gpu(); }
std::shared_ptr<CUstream_st> Partition::make_stream() const { no_gpu(); }

namespace gpu {

Inventory take_inventory() {
  return {.why_empty = "tilepipe was built without CUDA; install the CUDA 13 toolkit and build it "
                       "again with TILEPIPE_CUDA=ON"};
}
CurrentDevice::CurrentDevice(int ordinal) { if (ordinal >= 0) no_gpu(ordinal); }
CurrentDevice::~CurrentDevice() = default;

std::shared_ptr<void> allocate(int ordinal, std::size_t) { no_gpu(ordinal); }
void* allocate_mapped(std::size_t) { no_gpu(); }
void copy_and_wait(int, void*, const void*, std::size_t) { no_gpu(); }
void fill_and_wait(int, void*, unsigned char, std::size_t) { no_gpu(); }
void copy_on_stream(void*, const void*, std::size_t, CUstream_st*) { no_gpu(); }

Stream make_stream(int) { no_gpu(); }
bool is_in_capture(CUstream_st*) { no_gpu(); }
void synchronize(int) { no_gpu(); }
void synchronize(int, CUstream_st*) { no_gpu(); }
std::unique_ptr<Queues> make_queues(const QueueSetup&) { no_gpu(); }

void run(const Action&, const Execution&) { no_gpu(); }
void launch_hopper(const LaunchRequest&) { no_gpu(); }
void launch_portable(const LaunchRequest&) { no_gpu(); }
void launch_decode(const DecodeLaunch&) { no_gpu(); }
Residency decode_residency(int) { no_gpu(); }
bool has_cublaslt() { return false; }
std::size_t cublaslt_workspace_size(const Chain&) { return 0; }
void run_cublaslt(const Chain&, const Execution&, const CublasLtChoice&) { no_gpu(); }

Uuid uuid_of(int) { no_gpu(); }
std::optional<int> find_by_uuid(const Uuid&) { no_gpu(); }
Reach reach_of(int, int) { no_gpu(); }
Reach reach_by_uuid(const Uuid&, const Uuid&) { no_gpu(); }
void enable_peer_access(int, int) { no_gpu(); }
bool is_open_to_peers(const void*) { no_gpu(); }
IpcHandle export_memory(int, void*) { no_gpu(); }
std::shared_ptr<void> import_memory(int, const IpcHandle&) { no_gpu(); }
NcclId prepare_nccl(bool) { no_gpu(); }
std::shared_ptr<Nccl> connect_ranks(const NcclId&, int, int, int) { no_gpu(); }
CollectiveWatch* watch_of(const Nccl&) { no_gpu(); }

std::shared_ptr<GraphTimer> make_graph_timer(int, bool) { no_gpu(); }
std::function<double(double)> record_graph(const std::shared_ptr<GraphTimer>&, int,
                                           const std::function<void(CUstream_st*, int)>&) { no_gpu(); }
bool is_capturing(int, CUstream_st*) { no_gpu(); }
void fill_random(Device, DType, void*, std::int64_t, float, std::uint32_t) { no_gpu(); }
void quantize_and_wait(Device, const QuantizeArguments&) { no_gpu(); }
std::vector<float> gather_rows(Device, DType, const ConstMatrix&, std::span<const std::int64_t>) { no_gpu(); }
std::vector<float> reference_product(Device, DType, std::span<const float>, const ConstMatrix&,
                                     const std::optional<WeightScales>&) { no_gpu(); }

}  // namespace gpu
}  // namespace tilepipe
// clang-format on
// NOLINTEND(readability-named-parameter,readability-convert-member-functions-to-static)
