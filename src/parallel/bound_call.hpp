// One call of a parallel plan with its pointers filled in. It knows no strategy, and leaves the
// order of the steps to its users.
#pragma once

#include "parallel/linked_launch.hpp"
#include "parallel/team.hpp"
#include "plan/exchange.hpp"

namespace tilepipe {

/// One way to run a block.
struct Way {
  const ParallelPlan& plan;
  /// By the block's layers.
  gpu::CublasLtChoice library = {};
  /// In place of the block's own.
  std::optional<double> timeout_s = std::nullopt;
};

/// Each method that takes a stream needs that device's GPU to be current.
class BoundCall {
 public:
  /// The call has been validated. All four must outlive this.
  BoundCall(const ParallelBlock::State& block, const Way& way, const ParallelCall& request,
            const ParallelOverrides& forced);

  const Team& team;
  const ParallelPlan& plan;
  const ParallelCall& call;
  const ParallelOverrides& overrides;

  [[nodiscard]] Execution execution(int device, CUstream_st* stream) const;
  /// Whether the devices must run entry() first.
  [[nodiscard]] bool needs_epoch() const { return needs_epoch_; }
  [[nodiscard]] Entry entry(int device) const;

  /// What the overrides change ahead of the call. No peer may be at work meanwhile.
  [[nodiscard]] bool needs_preparing() const { return overrides.poisons || overrides.epoch; }
  void prepare(int device, CUstream_st* stream) const;
  void sleep_if_slowed(int device, CUstream_st* stream) const;

  /// On the caller's stream, before the first step and after the last.
  void stage_inputs() const;
  void deliver_output() const;

  /// False for a step that has nothing to do in this call.
  [[nodiscard]] bool runs(const Step& step) const;
  [[nodiscard]] static bool holds_meetings(const Step& step);
  /// Any kind but kAllReduce. `meeting` is held first, and only if holds_meetings() is true.
  void run_step(int index, CUstream_st* stream, const Meeting& meeting = {}) const;
  /// This process's kAllReduce steps of one reduction, each with its stream.
  void all_reduce(std::span<const std::pair<int, CUstream_st*>> steps) const;

 private:
  [[nodiscard]] bool is_out_of_reach(int buffer, const void* data) const;
  void bind_callers_tensor(int buffer);

  [[nodiscard]] BufferView view_of(const Place& place, const Step& step) const;
  [[nodiscard]] std::vector<Inlet> addends_of(const Step& step) const;
  [[nodiscard]] LinkedLaunch launch_of(const Step& step) const;
  [[nodiscard]] Sum sum_of(const Step& step) const;
  void run_fused(int index, const Execution& execution) const;
  void run_on_library(const Step& step, const Execution& execution) const;

  const ParallelBlock::State& block_;
  const Way& way_;
  DType dtype_;
  bool needs_epoch_;
  std::vector<BufferView> buffers_;
  std::vector<Copy> staged_inputs_;
  std::optional<Copy> staged_output_;
};

}  // namespace tilepipe
