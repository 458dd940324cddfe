// Turns each operation into steps. No function here touches a GPU or the memory of an operand.
#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "backend/backend.hpp"
#include "core/refuse.hpp"
#include "program/decode_stages.hpp"
#include "program/staging.hpp"
#include "runtime/tuning_cache.hpp"

namespace tilepipe {

/// What tools and tests may force on a call.
struct Overrides {
  std::optional<Plan> plan = std::nullopt;
  std::optional<Probe> probe = std::nullopt;
  /// Thread blocks or threads to start, even beyond what can be resident.
  std::optional<int> workers = std::nullopt;
  /// Moves the signal state to this epoch before the call.
  std::optional<std::uint32_t> epoch = std::nullopt;
  /// For a workspace that was sized for a call on which cuBLASLt did not win.
  bool avoids_cublaslt = false;

  [[nodiscard]] bool needs_own_kernel() const { return plan || probe || workers || epoch; }
};

/// How a call runs. For one of several launches, this describes the first.
struct Route {
  std::string_view backend;  ///< "cpu", "decode", "gemv", "hopper", "portable" or "cublaslt".
  std::optional<Plan> plan = std::nullopt;
  bool tuned = false;
  bool dequantizes = false;
  /// What was planned, with the layouts of the staged operands. A chain has no experts.
  ExpertShape shape = {};
};

/// Appends steps for one device and queue, with their intermediate results in one workspace.
class Lowering {
 public:
  /// Throws InvalidArgument for options or overrides that the device cannot follow.
  Lowering(std::string_view operation, Program& program, const Execution& execution,
           const Overrides& overrides = {}, int queue = kCallersQueue);

  void add(Action action);
  void add(const Chain& chain);
  void add(const LayerCall& call);
  void add(const Experts& experts);
  /// One launch takes kMaxGroups, and those of longest K first.
  void add(std::span<const Chain> groups);
  /// A launch that exchanges tiles with other devices. Its weights have aligned rows. With
  /// `has_row_pass`, its first inlet has 16 bits and no flags, and is quantised first.
  void add_linked(Chain chain, const ChainShape& shape, Links links, bool has_row_pass);
  /// One device's shards of a chain that fits the decode kernel, which adds up the results.
  void add_summed(const Chain& chain, const PeerSums& peers);
  /// The operands have been staged.
  void add_on_cublaslt(const Chain& chain, const gpu::CublasLtChoice& choice);

  /// They also serve any smaller token count on the same kernel.
  [[nodiscard]] std::size_t workspace_bytes() const;
  [[nodiscard]] Route route() const { return route_.value_or(Route{backend_.name}); }

 private:
  template <typename Actions>
  void add_each(const Actions& actions) {
    for (const auto& each : actions) add(Action(each));
  }
  void add_part(const Chain& chain);
  void add_stream_pass(DType dtype, AddNorm pass);
  void add_launch(std::unique_ptr<LaunchRequest> request, int stages);
  /// Applies the overrides, and moves them on past the launch.
  void apply_overrides(Launch& launch, int tickets, int cluster_size, int stages);

  /// Nothing if the call takes another route: because the kernel is not `wanted`, or where it
  /// `may_leave`, for the winner of a tuning. That is looked up by `tuned_as`.
  struct DecodeCandidate {
    ChainShape shape;
    bool wanted;
    std::optional<ExpertShape> tuned_as;
    bool may_leave = false;
  };
  std::optional<Plan> decode_plan_for(DType dtype, const DecodeCandidate& call);
  void add_decode(DType dtype, const Plan& plan, const DecodeStages& staged);
  /// Returns the experts as they take the scaled x.
  Experts add_scaling(Experts experts);
  void add_gemv(const Experts& experts, const ExpertShape& shape);
  void add_sorted(const Experts& experts);
  /// Returns the result of a layer's block that has experts.
  Matrix add_routed(const LayerCall& call, const ConstMatrix& normed);

  /// The forced plan, or else the planner's.
  template <typename Shape>
  [[nodiscard]] Plan plan_for(const Shape& shape) const {
    if (!overrides_.plan) {
      return choose_plan(shape, plan_target(execution_),
                         {execution_.options.pipelined, execution_.options.batch_invariant});
    }
    if (const auto flaw = find_flaw(*overrides_.plan, shape)) refuse(operation_, "{}", *flaw);
    return *overrides_.plan;
  }
  /// Calls that the decode kernel would take have winners of their own.
  [[nodiscard]] std::optional<Tuned> winner_for(DType dtype, const ExpertShape& shape,
                                                bool would_decode = false) const;
  /// Whether the options allow a winner on another route than the decode kernel.
  [[nodiscard]] bool takes(const Tuned& winner) const;
  /// Whether the options allow cuBLASLt, and it is predicted to take less than that.
  [[nodiscard]] bool leaves_for_cublaslt(DType dtype, const ChainShape& shape, double own_us) const;
  /// That, or the planner's choice.
  [[nodiscard]] Tuned quicker_route(DType dtype, const ChainShape& shape) const;
  void note_route(Route route);

  /// Lets the next steps use the workspace from `mark` on again.
  void rewind(const Arena& mark);

  std::string_view operation_;
  Program& program_;
  const Execution& execution_;
  const Backend& backend_;
  Overrides overrides_;
  int queue_;
  Arena arena_;
  std::size_t peak_bytes_ = 0;
  bool dequantizes_ = false;
  std::optional<Route> route_;
};

}  // namespace tilepipe
