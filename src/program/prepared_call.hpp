// A call on one device, lowered once. The public API, the bindings and the harness all use this.
#pragma once

#include <span>
#include <variant>

#include "program/lowering.hpp"
#include "runtime/misses.hpp"

namespace tilepipe {

/// A validated operation: mlp or chain, layer, moe, or grouped_gemm. It refers to its caller's
/// value.
using Work =
    std::variant<std::reference_wrapper<const Chain>, std::reference_wrapper<const LayerCall>,
                 std::reference_wrapper<const Experts>, std::span<const Chain>>;

/// It can run any number of times, with any workspace and stream, from one thread at a time. `work`
/// must outlive it.
class PreparedCall {
 public:
  /// It ignores the stream and the workspace of `execution`. Throws InvalidArgument.
  PreparedCall(const Work& work, const Execution& execution, const Overrides& overrides = {});

  [[nodiscard]] std::size_t workspace_bytes() const { return workspace_bytes_; }
  [[nodiscard]] const Program& program() const { return program_; }
  [[nodiscard]] const Route& route() const { return route_; }

  void run(const Workspace& workspace, CUstream_st* stream, const MissScope& scope = {});

 private:
  Work work_;
  Execution execution_;  ///< With the workspace that the steps now point into.
  Program program_;
  Route route_;
  std::size_t workspace_bytes_;
};

inline Route route_of(const Work& work, const Execution& execution) {
  return PreparedCall(work, execution).route();
}

/// They also serve any smaller token count, which may take the decode kernel.
std::size_t workspace_size(const Work& work, const Execution& execution);

/// Prepares the call and runs it once.
void run(const Work& work, const Execution& execution, const Overrides& overrides = {});

}  // namespace tilepipe
