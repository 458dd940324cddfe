// Turns the records of one call into a timeline on which every moment of every SM has one phase.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "backend/actions.hpp"
#include "backend/buffer.hpp"

namespace tilepipe {

enum class Phase : std::uint8_t {
  kRamp,     ///< From a launch's start until the SM has a task, and that task's first operands.
  kWaiting,  ///< For a later task or its first K block; or for an earlier stage's tiles.
  kMainLoop,
  kReduction,
  kEpilogue,
  kTail,  ///< After the SM's last task of a launch. An SM without one spends the launch here.
};

inline constexpr std::array kPhases{Phase::kRamp,      Phase::kWaiting,  Phase::kMainLoop,
                                    Phase::kReduction, Phase::kEpilogue, Phase::kTail};

/// "ramp", "waiting", "main_loop" and so on.
std::string_view name(Phase phase);

inline double microseconds(std::uint64_t time_ns) {
  return static_cast<double>(time_ns) / 1e3;
}

/// Nanoseconds since the call's first worker started.
struct Interval {
  std::uint64_t begin_ns = 0;
  std::uint64_t end_ns = 0;

  [[nodiscard]] std::uint64_t duration_ns() const { return end_ns - begin_ns; }
};

struct TracedTask {
  int layer = 0;
  int ticket = 0;  ///< Within its launch.
  int rank = 0;
  Task work = {};
  int worker = 0;
  /// Indexed by Phase. They follow one another, and the worker's next task, without a gap.
  std::array<Interval, kPhases.size()> phases = {};
  /// From the epilogue's end until the flag was published. The next task runs meanwhile.
  Interval signal = {};
  std::uint64_t input_wait_ns = 0;

  [[nodiscard]] const Interval& during(Phase phase) const {
    return phases[static_cast<int>(phase)];
  }
};

struct Trace {
  /// By launch, then worker, then time.
  std::vector<TracedTask> tasks;
  std::uint64_t span_ns = 0;
  /// The device's clock at time zero.
  std::uint64_t origin_ns = 0;
};

/// What a launch's schedule does not say of a stage.
struct StageRole {
  int layer = 0;
  bool awaits_peer = false;  ///< Its input comes from another device, tile by tile.
  bool signals_peer = false;
};

struct RecordedLaunch {
  int ticket_count = 0;
  int cluster_size = 1;
  std::size_t first_record = 0;
  /// Of a ticket and a rank.
  std::function<Task(int, int)> task_of = nullptr;
  std::function<bool(const Task&)> has_flag = nullptr;
  std::array<StageRole, kMaxDecodeStages> roles = {};
  /// Other warps finish a tile while the math warps go on.
  bool has_epilogue_warps = false;
};

/// Where the launches of one call on one device leave their records.
struct TraceLayout {
  std::vector<RecordedLaunch> launches;
  std::size_t record_count = 0;

  /// A row pass quantises the launch's input. Its tasks have no tiles and are not traced, so their
  /// time counts as ramp.
  RecordedLaunch& add(const Schedule& schedule, bool has_row_pass = false);
  /// Its passes over rows are not traced either.
  RecordedLaunch& add(const DecodeSchedule& schedule, const ActiveExperts& active = {});
};

/// Of the dense launches that have a probe. Layers are counted through all its chains.
TraceLayout layout_of(const Program& program, const ActiveExperts& active = {});

/// Several warps write a record, so a time that is unset or out of order gives an empty phase.
/// Throws DeviceError if a task with a tile has no record.
Trace make_trace(const TraceLayout& layout, std::span<const TaskRecord> records);

/// A device's memory for the records of one or more calls. Copies share it.
class TraceBuffer {
 public:
  TraceBuffer(Device device, TraceLayout layout, int calls = 1);

  /// For that call's Probe::records.
  [[nodiscard]] TaskRecord* data(int call = 0) const {
    return static_cast<TaskRecord*>(memory_.data()) + call * layout_.record_count;
  }
  /// These two are of the last call, and wait for the device.
  [[nodiscard]] std::vector<TaskRecord> records() const;
  [[nodiscard]] Trace trace() const { return make_trace(layout_, records()); }

 private:
  TraceLayout layout_;
  Buffer memory_;
};

}  // namespace tilepipe
