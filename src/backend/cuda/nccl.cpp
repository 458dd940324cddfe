#include "backend/cuda/nccl.hpp"

#include <chrono>
#include <future>
#include <mutex>
#include <thread>

#include "backend/cuda/allocation.hpp"
#include "backend/cuda/graphs.hpp"
#include "backend/cuda/nccl_library.hpp"
#include "backend/cuda/runtime.hpp"

namespace tilepipe::gpu {
namespace {

constexpr std::chrono::milliseconds kWatchPeriod{10};
/// How long an abort waits for a call into NCCL, which may itself be stuck on the lost peer.
constexpr std::chrono::milliseconds kAbortPatience{250};
constexpr std::chrono::seconds kClosingPatience{2};

/// What the watchdog shares with the callers. It may outlive them.
struct Connection {
  NcclCommunicator* communicator;
  int ordinal;
  CollectiveWatch* watch;
  std::timed_mutex mutex = {};
};

/// All zeros once the process is exiting, when CUDA frees the watch.
CollectiveWatch read_watch(CollectiveWatch& watch) {
  const auto lock = delay_exit();
  if (!lock) return {};
  const std::uint32_t call = observe(watch.call);
  return {watch.timeout_ns, call, observe(watch.is_lost), 0};
}

/// Returns true as soon as a call is overdue, or false once `closed` is ready.
bool finds_overdue_call(CollectiveWatch& watch, const std::future<void>& closed) {
  std::uint32_t known_call = 0;
  WaitClock clock;
  while (closed.wait_for(kWatchPeriod) == std::future_status::timeout) {
    const CollectiveWatch seen = read_watch(watch);
    if (seen.is_lost != 0) return true;
    if (seen.call != known_call) {
      known_call = seen.call;
      clock = {};
    } else if (seen.call != 0 && clock.has_expired(seen.timeout_ns)) {
      return true;
    }
  }
  return read_watch(watch).is_lost != 0;
}

/// Ending a communicator blocks while a graph holds it, and may wait for peers, so a thread of its
/// own does that. An abort ends NCCL's kernels first, also those of later graph replays.
void watch_over(Connection& connection, const std::future<void>& closed) {
  cudaSetDevice(connection.ordinal);
  const RelaxedCapture relaxed;
  if (finds_overdue_call(*connection.watch, closed)) {
    publish(connection.watch->is_aborted, 1);
    // A peer may still need this rank's last data to learn why the call failed.
    std::this_thread::sleep_for(kAbortPatience);
    if (connection.mutex.try_lock_for(kAbortPatience)) connection.mutex.unlock();
    nccl_library().abort(connection.communicator);
  } else {
    nccl_library().destroy(connection.communicator);
  }
}

}  // namespace

class Nccl {
 public:
  Nccl(NcclCommunicator* communicator, int ordinal)
      : connection_(new Connection{communicator, ordinal,
                                   new (allocate_mapped(sizeof(CollectiveWatch)))
                                       CollectiveWatch{}}) {
    std::packaged_task<void()> watchdog([connection = connection_, closed = closing_.get_future()] {
      watch_over(*connection, closed);
    });
    ended_ = watchdog.get_future();
    std::thread(std::move(watchdog)).detach();
  }

  ~Nccl() {
    if (is_forked_child()) return;  // It has no watchdog.
    closing_.set_value();
    ended_.wait_for(kClosingPatience);
  }

  Nccl(const Nccl&) = delete;
  Nccl& operator=(const Nccl&) = delete;

  [[nodiscard]] CollectiveWatch* watch() const { return connection_->watch; }

  void all_reduce(void* data, std::size_t count, NcclType type, NcclOperation operation,
                  CUstream_st* stream) {
    const std::scoped_lock lock(connection_->mutex);
    if (observe(watch()->is_aborted) != 0 ||
        nccl_library().all_reduce(data, data, count, type, operation, connection_->communicator,
                                  stream) == NcclStatus::kSuccess) {
      return;
    }
    // A broken connection is a lost rank like any other: the call's last kernel reports it.
    publish(watch()->is_aborted, 1);
    publish(watch()->is_lost, 1);
  }

 private:
  std::shared_ptr<Connection> connection_;
  std::promise<void> closing_;
  std::future<void> ended_;
};

NcclId prepare_nccl(bool makes_id) {
  const NcclLibrary& library = nccl_library();
  NcclId id{};
  if (makes_id) require(library.make_id(&id), "making an id");
  return id;
}

std::shared_ptr<Nccl> connect_ranks(const NcclId& id, int rank, int size, int ordinal) {
  const CurrentDevice current(ordinal);
  NcclCommunicator* communicator = nullptr;
  require(nccl_library().init_rank(&communicator, size, id, rank), "connecting the ranks");
  return std::make_shared<Nccl>(communicator, ordinal);
}

CollectiveWatch* watch_of(const Nccl& nccl) {
  return nccl.watch();
}

void all_reduce(Nccl& nccl, const Reduced& values, CUstream_st* stream) {
  const NcclType type = !values.dtype                      ? NcclType::kFloat32
                        : values.dtype == DType::kBFloat16 ? NcclType::kBFloat16
                                                           : NcclType::kFloat16;
  nccl.all_reduce(values.data, values.count, type,
                  values.dtype ? NcclOperation::kSum : NcclOperation::kMax, stream);
}

}  // namespace tilepipe::gpu
