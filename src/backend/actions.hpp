// Everything that a back end can be asked to do. Each action is a plain value.
#pragma once

#include <memory>
#include <span>
#include <variant>
#include <vector>

#include "backend/cuda/cublaslt_route.hpp"
#include "backend/cuda/nccl.hpp"
#include "core/activation_gradient.hpp"
#include "plan/exchange.hpp"
#include "plan/gemv.hpp"
#include "plan/launch_request.hpp"
#include "tilepipe/quantize.hpp"

namespace tilepipe {

struct Backend;

/// A pass over all rows, apart from any launch.
struct RowPass {
  DType dtype;
  RowNorm operands;
};

/// The same for the residual stream.
struct StreamPass {
  DType dtype;
  AddNorm operands;
};

/// The same for an activation and its gate.
struct GatePass {
  DType dtype;
  Activation activation;
  Pointwise operands;
};

/// Sorts the tokens' choices by expert, into the schedule's routing.
struct ExpertSort {
  Choices choices;
  ExpertSchedule schedule;
};

/// One launch of a tile-pipelined kernel.
struct KernelLaunch {
  const Backend* backend;
  std::unique_ptr<LaunchRequest> request;
};

/// One launch of the decode kernel.
struct DecodeKernelLaunch {
  std::unique_ptr<DecodeLaunch> request;
};

/// One launch of the GEMV kernel.
struct GemvLaunch {
  std::unique_ptr<ExpertGemv> request;
};

/// A staged chain on cuBLASLt.
struct LibraryChain {
  std::unique_ptr<Chain> chain;
  gpu::CublasLtChoice choice;
  void* workspace;
};

/// By a copy engine, which needs no peer access. Both matrices have contiguous rows.
struct DriverCopy {
  Copy copy;
};

/// In place, among the ranks of a process group.
struct AllReduce {
  gpu::Nccl* nccl;
  gpu::Reduced values;
};

/// These two serve tests and self-tests.
struct Fill {
  std::span<std::uint32_t> words;
  std::uint32_t value;
};
struct Sleep {
  int duration_ns;
};

/// The first does nothing, and only holds a place in an order.
using Action =
    std::variant<std::monostate, KernelLaunch, DecodeKernelLaunch, GemvLaunch, LibraryChain, Copy,
                 RowPass, StreamPass, GatePass, ScaledRows, LogitProduct, ExpertChoice, GatedSum,
                 ExpertSort, WeightedSum, QuantizeArguments, DequantizeArguments,
                 ActivationGradient, Entry, RankBarrier, SumAfterBarrier, SharedChoices, Exit,
                 DriverCopy, AllReduce, Fill, Sleep>;

inline constexpr int kCallersQueue = -1;

struct ProgramStep {
  Action action;
  Device device = {};
  Options options = {};
  /// The caller's stream, or one of a parallel block's own.
  int queue = kCallersQueue;
  /// Earlier steps of other queues that must have ended, by their index in the program.
  std::vector<int> after = {};
};

/// A call as a list of steps. Each queue runs its own in order, and a step on the caller's follows
/// all earlier steps and precedes all later ones.
using Program = std::vector<ProgramStep>;

/// For std::visit, which then refuses to compile if an action is left out.
template <typename... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};
template <typename... Cases>
Overloaded(Cases...) -> Overloaded<Cases...>;

}  // namespace tilepipe
