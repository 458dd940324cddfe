#include "parallel/peer_group.hpp"

#include "backend/cuda/allocation.hpp"
#include "backend/gpus.hpp"
#include "parallel/ipc_memory.hpp"
#include "parallel/rank_memory.hpp"
#include "parallel/survey.hpp"

namespace tilepipe {
namespace {

/// The signals, and the one flag that an Entry needs.
constexpr std::size_t kHeadBytes = 1024;
static_assert(sizeof(DeviceSignals) + sizeof(std::uint32_t) <= kHeadBytes);

std::size_t with_head(std::size_t bytes) {
  return round_up(kHeadBytes + bytes, kSharedUnitBytes);
}

std::unique_ptr<Queues> queues_on(Device device) {
  return device.is_cpu() ? cpu::make_queues() : gpu::make_queues({{device}, 0});
}

}  // namespace

std::shared_ptr<PeerGroup> PeerGroup::connect(std::string_view operation, const Group& group,
                                              std::size_t bytes) {
  free_closed_exports();
  Ranks ranks(operation, group);
  std::shared_ptr<PeerGroup> made;
  std::string failure;
  ranks.together([&] {
    const Capabilities found =
        decide(survey({.group = group}, {}, ranks), Strategy::kMicroBatch, Kernel::kAuto);
    failure = found.fallback_reason;
    if (!failure.empty()) return;
    try {
      const std::vector<std::size_t> sizes(group.size, with_head(bytes));
      made = std::make_shared<PeerGroup>(group, share_memory(group.device, ranks, sizes, sizes[0]),
                                         queues_on(group.device));
    } catch (const LinkError& error) {
      failure = error.what();
    }
  });
  if (!made) throw LinkError(failure);
  return made;
}

std::vector<std::shared_ptr<PeerGroup>> PeerGroup::within_process(Device device, int size,
                                                                  std::size_t bytes) {
  std::vector<std::shared_ptr<void>> memories(size);
  for (auto& each : memories) each = allocate_zeroed(device, with_head(bytes), with_head(bytes));
  queues_on(device);  // It loads the kernels, which could not be done while a rank waits.
  std::vector<std::shared_ptr<PeerGroup>> all(size);
  for (int rank = 0; rank < size; ++rank)
    all[rank] =
        std::make_shared<PeerGroup>(Group{rank, size, device}, memories, cpu::make_queues());
  return all;
}

PeerGroup::PeerGroup(const Group& group, std::vector<std::shared_ptr<void>> memories,
                     std::unique_ptr<Queues> queues)
    : rank_(group.rank),
      device_(group.device),
      timeout_s_(group.timeout_s),
      memories_(std::move(memories)),
      queues_(std::move(queues)) {
  // With both zero, the first call would count as abandoned.
  const LinkHeader header{.epoch = 1, .abandoned = 0};
  if (device_.is_cpu()) {
    signals_of(rank_)->header = header;
  } else {
    gpu::copy_and_wait(device_.gpu, signals_of(rank_), &header, sizeof(header));
  }
}

PeerGroup::~PeerGroup() {
  queues_->wait();
}

DeviceSignals* PeerGroup::signals_of(int rank) const {
  return static_cast<DeviceSignals*>(memories_[rank].get());
}

void* PeerGroup::memory_of(int rank) const {
  return static_cast<std::byte*>(memories_[rank].get()) + kHeadBytes;
}

RankBarrier PeerGroup::barrier(const Options& options) const {
  RankBarrier barrier{.own = signals_of(rank_),
                      .timeout_ns = timeout_ns(options.timeout_s.value_or(timeout_s_)),
                      .rank = rank_,
                      .only_peer = size() == 2 ? 1 - rank_ : -1};
  for (int peer = 0; peer < size(); ++peer) {
    if (peer != rank_) barrier.peers[peer] = signals_of(peer);
  }
  return barrier;
}

Entry PeerGroup::entry(const RankBarrier& barrier) const {
  DeviceSignals* own = signals_of(rank_);
  return {own, reinterpret_cast<std::uint32_t*>(own + 1), 1, barrier};
}

void PeerGroup::take_turn(CUstream_st* stream, const std::function<void()>& call) const {
  const gpu::CurrentDevice current(device_.gpu);
  queues_->take_turn(stream, shared_from_this(), call);
}

}  // namespace tilepipe
