// What a block can be spread over: GPUs, parts of one GPU, CPU threads, or processes.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <variant>
#include <vector>

#include "tilepipe/options.hpp"
#include "tilepipe/types.hpp"

struct CUstream_st;  // NOLINT(readability-identifier-naming): what cudaStream_t points to.

namespace tilepipe {

/// Some of one GPU's SMs, as a green context. Copies name the same partition.
class Partition {
 public:
  struct State;
  explicit Partition(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  [[nodiscard]] int gpu() const;
  /// Its place among the partitions that were made with it.
  [[nodiscard]] int index() const;
  [[nodiscard]] int sms() const;
  /// A new stream whose kernels run on these SMs alone.
  [[nodiscard]] std::shared_ptr<CUstream_st> make_stream() const;

 private:
  std::shared_ptr<const State> state_;
};

/// Splits a GPU into `count` disjoint partitions of equal size. SMs that are left over stay unused.
/// Asking again gives the same partitions, which last as long as the process.
/// Clusters of two blocks run on all of them; larger ones may not.
std::vector<Partition> partitions(int count, int gpu = 0);

/// A whole GPU, a CPU thread or a partition.
using Processor = std::variant<Device, Partition>;

/// One process's membership of a group with one device in each process.
struct Group {
  int rank = 0;
  int size = 1;
  Device device = Device::cpu();
  /// Fills `all` with every rank's `mine`, in rank order. Used only while a block is built.
  std::function<void(std::span<const std::byte> mine, std::span<std::byte> all)> all_gather = {};
  /// How long a call waits for a rank, unless Options::timeout_s is set.
  double timeout_s = kLongTimeoutS;
};

}  // namespace tilepipe
