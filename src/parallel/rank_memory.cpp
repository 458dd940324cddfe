#include "parallel/rank_memory.hpp"

#include "backend/buffer.hpp"
#include "backend/cpu/shared_memory.hpp"
#include "backend/cuda/allocation.hpp"
#include "backend/cuda/peers.hpp"
#include "parallel/ipc_memory.hpp"

namespace tilepipe {
namespace {

/// How the other ranks find one rank's memory.
struct Offer {
  gpu::IpcHandle on_gpu;
  /// The memory itself on the CPU, and otherwise the count of those that have closed it.
  cpu::SharedName on_host;
};

}  // namespace

std::shared_ptr<void> allocate_zeroed(Device device, std::size_t bytes, std::size_t zeroed_bytes) {
  const auto buffer = std::make_shared<Buffer>(device, bytes);
  if (device.is_cpu()) {
    std::memset(buffer->data(), 0, zeroed_bytes);
  } else {
    gpu::fill_and_wait(device.gpu, buffer->data(), 0, zeroed_bytes);
  }
  return {buffer, buffer->data()};
}

std::vector<std::shared_ptr<void>> share_memory(Device device, Ranks& ranks,
                                                const std::vector<std::size_t>& bytes_by_rank,
                                                std::size_t zeroed_bytes) {
  const auto attempt = [&](const std::function<void()>& work) {
    if (const std::string failure = ranks.attempt(work); !failure.empty()) throw LinkError(failure);
  };
  std::vector<std::shared_ptr<void>> all(ranks.size());
  std::shared_ptr<void>& own = all[ranks.rank()];
  cpu::SharedMemory shared;
  Offer offer{};
  attempt([&] {
    const std::size_t bytes = bytes_by_rank[ranks.rank()];
    shared = cpu::create_shared_memory(device.is_cpu() ? bytes : kCloseCountBytes);
    offer.on_host = *shared.name;
    own = device.is_cpu() ? shared.mapping : allocate_zeroed(device, bytes, zeroed_bytes);
    if (!device.is_cpu()) offer.on_gpu = gpu::export_memory(device.gpu, own.get());
  });
  if (!device.is_cpu()) own = hold_exported(std::move(own), shared.mapping, ranks.size() - 1);
  const std::vector<Offer> offers = ranks.gather(offer);
  attempt([&] {
    for (int rank = 0; rank < ranks.size(); ++rank) {
      if (rank == ranks.rank()) continue;
      all[rank] = cpu::open_shared_memory(offers[rank].on_host,
                                          device.is_cpu() ? bytes_by_rank[rank] : kCloseCountBytes);
      if (!device.is_cpu())
        all[rank] = hold_imported(gpu::import_memory(device.gpu, offers[rank].on_gpu), all[rank]);
    }
  });
  return all;
}

}  // namespace tilepipe
