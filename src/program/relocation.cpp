#include "program/relocation.hpp"

#include <bit>
#include <cstdint>

namespace tilepipe {
namespace {

template <typename T, typename... Others>
constexpr bool kIsOneOf = (std::is_same_v<T, Others> || ...);

class Relocator {
 public:
  Relocator(const void* from, void* to, std::size_t bytes)
      : from_(std::bit_cast<std::uintptr_t>(Arena(const_cast<void*>(from)).take(0))),
        to_(std::bit_cast<std::uintptr_t>(Arena(to).take(0))),
        bytes_(bytes - Arena::kAlignment) {}

  template <typename... Values>
  void operator()(Values&... values) const {
    (move(values), ...);
  }

 private:
  template <typename T>
  void move(T*& pointer) const {
    const std::uintptr_t offset = std::bit_cast<std::uintptr_t>(pointer) - from_;
    if (offset <= bytes_) pointer = std::bit_cast<T*>(to_ + offset);
  }
  template <typename View>
  requires std::is_pointer_v<decltype(View::data)>
  void move(View& view) const { move(view.data); }
  template <typename T>
  void move(std::optional<T>& value) const {
    if (value) move(*value);
  }

  void move(WeightScales& each) const { move(each.scales); }
  void move(RowNorm& each) const { (*this)(each.source, each.weight, each.target, each.scales); }
  void move(Routing& each) const {
    (*this)(each.row_tiles, each.bands, each.token_of_row, each.places, each.counts);
  }
  void move(AddNorm& each) const {
    (*this)(each.input, each.branch_norm.weight, each.residual, each.out, each.norm.weight,
            each.normed);
  }
  /// Biases, and the weight of a chain's norm, are read where they lie.
  void move(Layer& each) const { (*this)(each.weight, each.gate, each.scales, each.gate_scales); }
  void move(Chain& chain) const {
    (*this)(chain.x, chain.residual, chain.out);
    for (Layer& layer : chain.layers()) move(layer);
  }

  void move(Choices& each) const { (*this)(each.ids, each.weights); }
  void move(Experts& each) const { (*this)(each.chain, each.choices); }
  void move(LogitProduct& each) const { (*this)(each.x, each.weight, each.out); }
  void move(ExpertChoice& each) const { (*this)(each.logits, each.ids, each.weights); }
  void move(GatedSum& each) const { (*this)(each.logits, each.addend, each.out); }

  void move(KernelLaunch& launch) const {
    LaunchRequest& request = *launch.request;
    BoundChain& bound = request.bound;
    (*this)(bound.chain, bound.partials, bound.x_scales, request.norm.operands);
    for (int layer = 0; layer < bound.shape.layer_count; ++layer) {
      (*this)(bound.outputs[layer], bound.output_scales[layer]);
    }
    if (request.experts) (*this)(request.experts->operands, request.experts->schedule.routing);
    if (!request.groups) return;
    for (Chain& group : request.groups->chains) move(group);
  }
  void move(DecodeKernelLaunch& launch) const {
    for (DecodeStage& stage : launch.request->stages)
      (*this)(stage.layer, stage.stream, stage.own_norm.squares, stage.input_norm.squares);
    if (const auto& experts = launch.request->experts)
      (*this)(experts->operands, experts->choice, experts->shared_gate);
  }
  void move(GemvLaunch& launch) const {
    ExpertGemv& request = *launch.request;
    (*this)(request.routing, request.input, request.out);
  }
  void move(StreamPass& each) const { move(each.operands); }
  void move(LibraryChain& each) const { (*this)(*each.chain, each.workspace); }
  void move(Copy& each) const { (*this)(each.source, each.target); }
  void move(RowPass& each) const { move(each.operands); }
  void move(GatePass& each) const {
    (*this)(each.operands.value, each.operands.gate, each.operands.out);
  }
  void move(ScaledRows& each) const { (*this)(each.x, each.choices, each.out, each.ones); }
  void move(ExpertSort& each) const { (*this)(each.choices, each.schedule.routing); }
  void move(WeightedSum& each) const { (*this)(each.results, each.places, each.choices, each.out); }
  void move(DequantizeArguments& each) const { move(each.out); }

  std::uintptr_t from_;
  std::uintptr_t to_;
  std::size_t bytes_;
};

}  // namespace

void* no_workspace() {
  return std::bit_cast<void*>(std::uintptr_t{1} << 62);
}

void relocate(Program& program, const void* from, void* to, std::size_t bytes) {
  const Relocator relocator(from, to, bytes);
  for (ProgramStep& step : program) {
    std::visit(
        [&]<typename Each>(Each& each) {
          if constexpr (kIsOneOf<Each, KernelLaunch, DecodeKernelLaunch, GemvLaunch, LibraryChain,
                                 Copy, RowPass, StreamPass, GatePass, ScaledRows, LogitProduct,
                                 ExpertChoice, GatedSum, ExpertSort, WeightedSum,
                                 DequantizeArguments>) {
            relocator(each);
          }
        },
        step.action);
  }
}

}  // namespace tilepipe
