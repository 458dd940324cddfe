// A stress test of the library's own store, publish, await and load, on a Hopper GPU.
#pragma once

#include <cstdint>

#include "tilepipe/device/signal.hpp"

namespace tilepipe::protocol {

/// One deliberate departure from the protocol.
enum class Mutant : std::uint8_t {
  kNone,
  kEarlySignal,    ///< Publishes before it stores.
  kReadWait,       ///< Waits only until the store has read its shared memory.
  kNoSharedFence,  ///< No proxy fence between writing shared memory and storing it.
  kNoLoadFence,    ///< No proxy fence between the acquire and the load.
  kRelaxedFlag,    ///< Neither release nor acquire.
};

struct Handover {
  Scope scope = Scope::kGpu;
  Mutant mutant = Mutant::kNone;
  /// Threads write the tile to global memory themselves, as they do split sums.
  bool plain_stores = false;
  /// The tiles lie across PCIe, where a store takes much longer to land.
  bool host_memory = false;
  std::uint32_t rounds_per_pair = 0;
};

struct HandoverResult {
  std::uint32_t pairs;
  std::uint32_t checked_tiles;
  std::uint32_t wrong_tiles;
  std::uint32_t missed_deadlines;
};

bool has_hopper();

/// Pairs of blocks pass tiles with a new pattern each round and with random delays, while the other
/// SMs load the memory system. Throws if CUDA fails.
HandoverResult run_handover(const Handover& handover);

}  // namespace tilepipe::protocol
