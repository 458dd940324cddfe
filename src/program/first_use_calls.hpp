// The small calls by which a kernel is checked. A set lies in one block of memory, so the same
// calls can be made of the host's copy and the GPU's.
#pragma once

#include <algorithm>
#include <array>
#include <random>
#include <vector>

#include "core/number_format.hpp"
#include "program/prepared_call.hpp"

namespace tilepipe {

/// All that the arena has handed out, from `first` on. The deviation keeps every layer's values
/// near one.
inline void fill_with_normals(DType dtype, const void* first, const Arena& arena) {
  std::normal_distribution<float> normal(0, 0.25F);
  std::minstd_rand random(1);  // NOLINT(bugprone-random-generator-seed): copies must be equal.
  std::generate_n(static_cast<std::uint16_t*>(const_cast<void*>(first)),
                  (arena.bytes_needed() - Arena::kAlignment) / kElementBytes,
                  [&] { return from_float(dtype, normal(random)); });
}

/// Between them the calls take every shape of the main loop, and no size is a multiple of a tile.
struct PortableCalls {
  static constexpr int kTokens = 200;
  static constexpr int kHidden = 72;
  static constexpr int kInner = 200;
  static constexpr int kOutputs = 520;
  static constexpr int kExperts = 3;

  PortableCalls(DType dtype, void* memory) : arena(memory) {
    const auto matrix = [&](int rows, int columns) {
      return Matrix{arena.take(kElementBytes * rows * columns), rows, columns};
    };
    const auto vector = [&](int size) { return ConstVector{matrix(1, size).data, size}; };
    const Matrix x = matrix(kTokens, kHidden);
    const Matrix up = matrix(kInner, kHidden);
    block = make_chain(MlpArguments{.dtype = dtype,
                                    .x = x,
                                    .up = up,
                                    .down = matrix(kOutputs, kInner),
                                    .activation = Activation::kSilu,
                                    .gate = matrix(kInner, kHidden),
                                    .up_bias = vector(kInner),
                                    .gate_bias = vector(kInner),
                                    .down_bias = vector(kOutputs),
                                    .residual = matrix(kTokens, kOutputs),
                                    .out = matrix(kTokens, kOutputs),
                                    .norm_weight = vector(kHidden)});

    ids = static_cast<std::int32_t*>(arena.take(sizeof(std::int32_t) * kTokens));
    experts =
        make_experts({.dtype = dtype,
                      .x = x,
                      .gate_up = {matrix(kExperts * 2 * kInner, kHidden).data, kExperts,
                                  2 * std::int64_t{kInner}, kHidden},
                      .down = {matrix(kExperts * kHidden, kInner).data, kExperts, kHidden, kInner},
                      .expert_ids = {ids, kTokens, 1},
                      .expert_weights = matrix(kTokens, 1),
                      .out = matrix(kTokens, kHidden)});

    const std::array<ConstMatrix, 2> inputs{x, matrix(9, kInner)};
    const std::array<ConstMatrix, 2> weights{up, ConstMatrix(up).transposed()};
    const std::array outs{matrix(kTokens, kInner), matrix(9, kHidden)};
    groups = make_groups({dtype, inputs, weights, outs});
  }

  /// For the host's copy. The experts get few, some and many tokens.
  void fill() const {
    fill_with_normals(block.dtype, block.x.data, arena);
    for (int token = 0; token < kTokens; ++token)
      ids[token] = token % 20 == 0 ? 0 : token % 4 == 0 ? 1 : 2;
  }

  [[nodiscard]] std::size_t workspace_bytes(const Execution& execution) const {
    return std::max({workspace_size(block, execution), workspace_size(experts, execution),
                     workspace_size(groups, execution)});
  }

  /// The block has more tickets than any GPU has SMs, so that Cluster Launch Control takes part.
  void run_all(const Execution& execution, const std::optional<Probe>& probe) const {
    const Plan plan{1, 2, {StagePlan{}, StagePlan{.tile_width = 16, .splits = 4}}};
    run(block, execution, {.plan = plan, .probe = probe});
    run(experts, execution);
    run(groups, execution);
  }

  [[nodiscard]] std::array<Matrix, 4> outputs() const {
    return {block.out, experts.chain.out, groups[0].out, groups[1].out};
  }

  Arena arena;
  Chain block;
  std::int32_t* ids;
  Experts experts;
  std::vector<Chain> groups;
};

}  // namespace tilepipe
