// One call of a parallel plan with its pointers filled in. It lowers single steps, and knows
// neither a strategy nor their order.
#pragma once

#include "parallel/call.hpp"

namespace tilepipe {

class BoundCall {
 public:
  /// The call has been validated. All arguments must outlive this, whose methods append to
  /// `program`.
  BoundCall(const ParallelBlock::State& block, const Variant& variant, const ParallelCall& request,
            const ParallelOverrides& forced, Program& program);

  const Mesh& mesh;
  const ParallelPlan& plan;
  const ParallelCall& call;
  const ParallelOverrides& overrides;

  [[nodiscard]] Execution execution(int device) const;
  /// Whether the devices must run entry() first.
  [[nodiscard]] bool needs_epoch() const { return needs_epoch_; }
  [[nodiscard]] Entry entry(int device) const;
  [[nodiscard]] StampSource stamp() const;
  /// False for a step that has nothing to do in this call.
  [[nodiscard]] bool runs(const Step& step) const;

  void add(Action action, int device, int queue) const;
  /// What the overrides change ahead of the call. No peer may be at work meanwhile.
  void prepare(int device, int queue) const;
  void sleep_if_slowed(int device, int queue) const;
  /// On the caller's stream, before the first step and after the last.
  void stage_inputs() const;
  void deliver_output() const;
  /// `barrier` is held first, if it has any ranks.
  void add_step(int index, int queue, const RankBarrier& barrier = {}) const;

 private:
  [[nodiscard]] bool is_out_of_reach(int buffer, const void* data) const;
  void bind_callers_tensor(int buffer);

  [[nodiscard]] BufferView view_of(const Place& place, const Step& step) const;
  [[nodiscard]] std::vector<Inlet> addends_of(const Step& step) const;
  [[nodiscard]] Sum sum_of(const Step& step) const;
  [[nodiscard]] PeerSums peers_of(const Step& step) const;
  void add_copy(const Copy& copy) const;
  void add_products(int index, int queue) const;

  const ParallelBlock::State& block_;
  const Variant& variant_;
  Program& program_;
  DType dtype_;
  bool needs_epoch_;
  std::vector<BufferView> buffers_;
  std::vector<Copy> staged_inputs_;
  std::optional<Copy> staged_output_;
};

}  // namespace tilepipe
