// The ranks of one host, with memory that all can reach, for calls that read their weights in
// place.
#pragma once

#include <functional>
#include <memory>

#include "backend/queues.hpp"
#include "runtime/misses.hpp"

namespace tilepipe {

/// Gives a call's workspace, which lasts until the call's work on the stream has ended.
using WorkspaceSource = std::function<Workspace(std::size_t bytes)>;

class PeerGroup : public std::enable_shared_from_this<PeerGroup> {
 public:
  /// Each rank gets so many bytes of zeros. All ranks throw DeviceError if some cannot reach them.
  static std::shared_ptr<PeerGroup> connect(std::string_view operation, const Group& group,
                                            std::size_t bytes);
  /// For tests: ranks in this process. Their calls must run at once, so nothing orders them.
  static std::vector<std::shared_ptr<PeerGroup>> within_process(Device device, int size,
                                                                std::size_t bytes);

  PeerGroup(const Group& group, std::vector<std::shared_ptr<void>> memories,
            std::unique_ptr<Queues> queues);
  /// Waits for the calls that still use the memory.
  ~PeerGroup();
  PeerGroup(const PeerGroup&) = delete;
  PeerGroup& operator=(const PeerGroup&) = delete;

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return static_cast<int>(memories_.size()); }
  [[nodiscard]] void* memory_of(int rank) const;
  [[nodiscard]] const MissScope& miss_scope() const { return miss_scope_; }

  /// It neither signals nor awaits anything yet.
  [[nodiscard]] RankBarrier barrier(const Options& options) const;
  /// Of a call whose first barrier is that.
  [[nodiscard]] Entry entry(const RankBarrier& barrier) const;

  /// Runs `call` after all earlier parallel calls and replays on the device.
  void take_turn(CUstream_st* stream, const std::function<void()>& call) const;

 private:
  [[nodiscard]] DeviceSignals* signals_of(int rank) const;

  int rank_;
  Device device_;
  double timeout_s_;
  MissScope miss_scope_ = make_miss_scope(/*is_lasting=*/true);
  std::vector<std::shared_ptr<void>> memories_;
  std::unique_ptr<Queues> queues_;
};

}  // namespace tilepipe
