// Turns a cluster's partials into a tile of the output.
#pragma once

#include "kernels/common/activation.cuh"
#include "kernels/decode/token_factors.cuh"

namespace tilepipe::kernels::decode {

/// One thread's share of a tile: four columns of a pair of tokens in each round. The whole call
/// waits for run(), so all that can be is worked out and loaded before it.
template <typename Block>
class TileEpilogue {
 public:
  /// Starts the loads that need no input.
  TILEPIPE_DEVICE TileEpilogue(const Block& block, const Task& work, int thread) : block_(block) {
    const DecodeSchedule& schedule = block.schedule();
    const DecodeStageSchedule& stage = schedule.stages[work.stage];
    const StageOperands& operands = block.parameters.stages[work.stage];
    panels_ = ptx::pinned(static_cast<int>(stage.panels));
    activation_ = ptx::pinned(static_cast<int>(operands.activation));
    // Only then has the second panel columns of its own, and threads for them.
    const int lane_shift = stage.panels == Panels::kRows ? 5 : 4;
    const int in_pair = thread & ((1 << lane_shift) - 1);
    own_pair_ = thread >> lane_shift;
    round_pairs_ = kEpilogueThreads >> lane_shift;
    const int pair = (own_pair_ << schedule.cluster_shift) + block.rank;
    round_tokens_ = 2 * round_pairs_ << schedule.cluster_shift;
    warp_tokens_ = ptx::uniform(schedule.tokens - 2 * pair);
    // send_partials() has the layout.
    partials_ =
        ptx::pinned(static_cast<int>(in_pair / 4 * 8 * sizeof(float4) +
                                     (in_pair % 2 * kColumns ^ in_pair / 4 % 4) * sizeof(float4) +
                                     in_pair / 2 % 2 * sizeof(float2)));

    const int row = in_pair % 16 * kColumns;
    const int column =
        work.column_tile * stage.tile_columns + in_pair / 16 * stage.panel_rows + row;
    columns_ = ptx::pinned(row < stage.panel_rows ? min(stage.outputs - column, kColumns) : 0);
    tokens_ = ptx::pinned(columns_ > 0 ? schedule.tokens - 2 * pair : 0);
    const auto place = [&](const auto& rows) {
      return std::remove_cvref_t<decltype(rows)>{
          ptx::pinned(rows.data + 2 * pair * rows.stride + column), ptx::pinned(rows.stride)};
    };
    residual_ = place(operands.stream.residual);
    out_ = place(operands.stream.out);
    has_shares_ = has_shares(block, work);
    gives_logits_ = Block::kHasExperts && operands.gives_logits;
    std::int64_t expert_biases = 0;
    if constexpr (Block::kHasExperts) {
      out_.data += gives_logits_ ? column : work.weight * schedule.tokens * out_.stride;
      if (stage.stacking == Stacking::kOutputs)
        expert_biases = block.expert_in(work, work.weight) * block.experts().up.bias_stride;
    }
    normed_ = place(operands.stream.normed);
    has_norm_ = ptx::pinned(int{operands.squares != nullptr});
    squares_ = ptx::pinned(reinterpret_cast<float2*>(operands.squares) + pair * stage.tiles +
                           work.column_tile);
    stores_squares_ = in_pair == 0;
    has_residual_ = operands.stream.residual.data != nullptr;
    round_squares_ = ptx::pinned(round_tokens_ / 2 * stage.tiles);
    clamp_ = &block.gate(work).clamp;
    has_clamp_ = ptx::pinned(int{is(Panels::kGateAndUp) && clamp_->is_needed});

    const auto vector = [&](const std::uint16_t* values, std::int64_t stride, std::int64_t first,
                            float(&target)[kColumns]) {
#pragma unroll
      for (int i = 0; i < kColumns; ++i) {
        const bool exists = values != nullptr && i < columns_;
        target[i] = Element::widen(exists ? __ldcg(values + first + (column + i) * stride) : 0);
      }
    };
    const RowOperands& first = is(Panels::kGateAndUp) ? block.gate(work).rows : operands.rows;
    vector(first.bias, first.bias_stride, expert_biases, first_bias_);
    vector(operands.rows.bias, operands.rows.bias_stride, expert_biases, up_bias_);
    vector(operands.stream.norm.weight, 1, 0, gain_);
#pragma unroll
    for (float& gain : gain_) gain += operands.stream.norm.offset;
  }

  /// Starts the loads of what earlier stages wrote.
  TILEPIPE_DEVICE void fetch_residual() {
#pragma unroll
    for (int i = 0; i < kRoundsAhead; ++i) residuals_[i] = load_residual(i);
  }

  /// `await_partials()` is called last thing before they are needed.
  TILEPIPE_DEVICE void run(bool has_input_norm, bool is_poisoned, auto await_partials) {
    const auto run_for = [&]<int kSenders>() {
      const float plain = is_poisoned ? poison() : 1;
      await_partials();
#pragma unroll 1
      while (warp_tokens_ > 0) {
        run_round<kSenders>(
            has_input_norm && !is_poisoned ? block_.shared.inverse_rms[own_pair_]
                                           : float2{plain, plain},
            has_shares_ && !is_poisoned ? block_.shared.shares[own_pair_] : float2{1, 1});
        if constexpr (kRoundsAhead == 1) break;
        move_on();
      }
    };
    static_assert(kMaxDecodeCluster == 4);
    const int senders = block_.schedule().cluster_size;
    senders == 2   ? run_for.template operator()<2>()
    : senders == 4 ? run_for.template operator()<4>()
                   : run_for.template operator()<1>();
  }

 private:
  using Element = FixedElement<Block::kDType>;
  static constexpr int kColumns = 4;
  static constexpr int kRoundsAhead = Block::kTokens == 8 ? 1 : 2;
  using Values = float[2][kColumns];
  struct Residual {
    uint2 tokens[2];
  };

  static TILEPIPE_DEVICE void each(auto action) {
#pragma unroll
    for (int i = 0; i < 2 * kColumns; ++i) action(i / kColumns, i % kColumns);
  }
  static TILEPIPE_DEVICE float value_of(uint2 four, int i) {
    const float2 two = Element::unpack(i < 2 ? four.x : four.y);
    return i % 2 == 0 ? two.x : two.y;
  }

  TILEPIPE_DEVICE bool is(Panels panels) const {
    return panels_ == static_cast<int>(panels);
  }

  TILEPIPE_DEVICE Residual load_residual(int round) const {
    const auto of = [&](int t) {
      const int token = round * round_tokens_ + t;
      return ptx::load_half_piece(residual_.data + token * residual_.stride,
                                  has_residual_ && token < tokens_);
    };
    return {{of(0), of(1)}};
  }

  template <int kSenders>
  TILEPIPE_DEVICE void run_round(float2 factors, float2 shares) const {
    Values values;
    Values second;
    add_partials<kSenders>(0, values);
    add_partials<kSenders>(kPairBytes / 2, second);
    each([&](int t, int i) {
      const float factor = t == 0 ? factors.x : factors.y;
      if (is(Panels::kHalves)) values[t][i] += second[t][i];
      values[t][i] = values[t][i] * factor + first_bias_[i];
      second[t][i] = is(Panels::kGateAndUp) ? second[t][i] * factor + up_bias_[i] : 1;
    });
    if (activation_ != static_cast<int>(Activation::kIdentity) || has_clamp_) {
      if (has_clamp_) [[unlikely]]
        each([&](int t, int i) { clamp_->apply(values[t][i], second[t][i]); });
      with_activation(static_cast<Activation>(activation_), [&](auto activation) {
        each([&](int t, int i) { values[t][i] = activate<activation.value>(values[t][i]); });
      });
    }
    each([&](int t, int i) {
      if constexpr (Block::kHasExperts) {
        // What an expert makes of a token that did not choose it may be Inf.
        const float share = t == 0 ? shares.x : shares.y;
        values[t][i] = share == 0 ? 0 : values[t][i] * second[t][i];
        second[t][i] = share;
      }
      values[t][i] = values[t][i] * second[t][i] + value_of(residuals_[0].tokens[t], i);
    });
    if (gives_logits_) return store_logits(values);
    store(out_, values);
    if (has_norm_) store_normed(values);
  }

  TILEPIPE_DEVICE void move_on() {
    warp_tokens_ -= round_tokens_;
    if (warp_tokens_ <= 0) return;
    tokens_ -= round_tokens_;
    own_pair_ += round_pairs_;
    squares_ += round_squares_;
    residual_.data += round_tokens_ * residual_.stride;
    out_.data += round_tokens_ * out_.stride;
    normed_.data += round_tokens_ * normed_.stride;
    residuals_[0] = residuals_[kRoundsAhead - 1];
    residuals_[kRoundsAhead - 1] = load_residual(1);
  }

  /// In the order of the senders.
  template <int kSenders>
  TILEPIPE_DEVICE void add_partials(int offset, Values& values) const {
    constexpr int kStride = Block::Shared::kPartialBytes / kSenders / sizeof(float2);
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      const auto* parts =
          reinterpret_cast<const float2*>(block_.shared.partials + own_pair_ * kPairBytes + offset +
                                          (partials_ ^ i * sizeof(float4)));
      float2 sum = parts[0];
#pragma unroll
      for (int sender = 1; sender < kSenders; ++sender)
        sum = {sum.x + parts[sender * kStride].x, sum.y + parts[sender * kStride].y};
      values[0][i] = sum.x;
      values[1][i] = sum.y;
    }
  }

  TILEPIPE_DEVICE void store(const Rows<std::uint16_t>& rows, const Values& values) const {
#pragma unroll
    for (int t = 0; t < 2; ++t) {
      const float* own = values[t];
      ptx::store_half_piece(rows.data + t * rows.stride,
                            {Element::pack(own[0], own[1]), Element::pack(own[2], own[3])},
                            t < tokens_);
    }
  }

  TILEPIPE_DEVICE void store_logits(const Values& values) const {
    each([&](int t, int i) {
      if (i % 2 != 0) return;
      ptx::store_half_piece(out_.data + t * out_.stride + 2 * i,
                            {__float_as_uint(values[t][i]), __float_as_uint(values[t][i + 1])},
                            t < tokens_);
    });
  }

  TILEPIPE_DEVICE void store_normed(Values& values) const {
    float squares[2] = {};
    each([&](int t, int i) {
      if (i < columns_) squares[t] += values[t][i] * values[t][i];
      values[t][i] *= gain_[i];
    });
    store(normed_, values);
    const float2 total = add_across<16>({squares[0], squares[1]}, is(Panels::kRows) ? 32 : 16);
    ptx::store_half_piece(squares_, {__float_as_uint(total.x), __float_as_uint(total.y)},
                          stores_squares_ && tokens_ > 0);
  }

  const Block& block_;
  int panels_;
  int activation_;
  int own_pair_;  ///< Among the block's.
  int round_pairs_;
  int round_tokens_;
  int warp_tokens_;  ///< Those from the warp's first on.
  int tokens_;       ///< The same from this thread's, if it has a column.
  int partials_;     ///< The offset of its first column in a pair's.
  int columns_;
  Rows<const std::uint16_t> residual_;  ///< These three start at its first token and column.
  Rows<std::uint16_t> out_;
  Rows<std::uint16_t> normed_;
  int has_norm_;
  float2* squares_;
  int round_squares_;
  const ClampSteps* clamp_;
  int has_clamp_;
  bool has_shares_;
  bool gives_logits_;
  bool has_residual_;
  bool stores_squares_;
  float first_bias_[kColumns];
  float up_bias_[kColumns];
  float gain_[kColumns];
  Residual residuals_[kRoundsAhead];
};

}  // namespace tilepipe::kernels::decode
