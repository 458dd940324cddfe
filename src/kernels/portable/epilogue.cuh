// Takes a pass's accumulators through shared memory, a band of 64 tokens at a time. There each
// thread finds eight adjacent columns, so one short loop serves every shape and stores whole
// pieces.
#pragma once

#include "kernels/common/activation.cuh"
#include "kernels/common/probe.cuh"
#include "kernels/portable/tile.cuh"

namespace tilepipe::kernels::portable {

inline constexpr int kBandRows = 64;

class Band {
 public:
  /// The band starts `row` tokens into the tile.
  TILEPIPE_DEVICE Band(Block& block, const Tile& tile, const Pass& pass, int row)
      : block_(block),
        tile_(tile),
        pass_(pass),
        row_(row),
        rows_(smaller(tile.work.rows - row, kBandRows)),
        pass_columns_(tile.columns_in(pass.shape.width)) {}

  /// Takes the first half of the accumulators, and moves the second into its place.
  TILEPIPE_DEVICE void finish(Accumulators& acc) const {
    __syncthreads();  // The buffer is free.
    if (has_residual()) copy_residual();
    lay_out(acc);
    __syncthreads();
    if (tile_.work.is_finisher && tile_.work.split > 0) {
      const FlagRange pieces = addend_flags(block_.schedule(), tile_.work);
      if (is_first()) block_.await_flags(pieces, pieces.end);
      add_partials();
      __syncthreads();
    }
    if (is_first()) {
      block_.mark(&TaskRecord::reduced_ns);
      delay_if_probed(block_.parameters.probe, tile_.work.stage, block_.shared.ticket);
    }
    if (tile_.work.is_finisher) return store_output();
    store_partial();
  }

 private:
  using Values = float[kPieceValues];
  /// These share the store loop's branches, which take longer than one row's arithmetic.
  static constexpr int kRowsAtOnce = 2;
  using Rows = Values[kRowsAtOnce];

  /// A row holds the first four accumulators of every eight, and then the others. With this padding
  /// neither the writers nor the readers collide in a bank.
  static constexpr int kHalfRowFloats = kWide.width / 2 + 4;
  static constexpr int kRowFloats = 2 * kHalfRowFloats;
  static constexpr int kResidualStart = kBandRows * kRowFloats * sizeof(float);
  static_assert(kResidualStart + kBandRows * kWide.width * kElementBytes <= kBufferBytes);

  /// The thread's eight of `width` columns, in every `row_step`th row from `row` on.
  struct Share {
    int column;
    int row;
    int row_step;
  };

  TILEPIPE_DEVICE bool is_first() const { return row_ + pass_.column == 0; }

  TILEPIPE_DEVICE Share share_of(int width) const {
    const int shift = __ffs(width / kPieceValues) - 1;
    return {ptx::thread_number() * kPieceValues & (width - 1), ptx::thread_number() >> shift,
            kThreads >> shift};
  }

  TILEPIPE_DEVICE float4* accumulators_at(int row, int weight_row) const {
    return reinterpret_cast<float4*>(block_.shared.buffer) + row * (kRowFloats / 4) +
           static_cast<unsigned>(weight_row) / kPieceValues;
  }

  TILEPIPE_DEVICE void read(Values& values, int row, int weight_row, const Values& bias) const {
    const float4 low = accumulators_at(row, weight_row)[0];
    const float4 high = accumulators_at(row, weight_row)[kHalfRowFloats / 4];
    const Values acc = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int i = 0; i < kPieceValues; ++i) values[i] = acc[i] + bias[i];
  }

  TILEPIPE_DEVICE void lay_out(Accumulators& acc) const {
    const Shape shape = pass_.shape;
    const unsigned lane = ptx::thread_number() % 32;
    const unsigned warp = ptx::thread_number() / 32;
    const int down_mask = shape.warps_down() - 1;
    auto* first =
        reinterpret_cast<float2*>(accumulators_at((warp & down_mask) * 16 + lane / 4,
                                                  (warp >> down_mask) * shape.warp_width())) +
        lane / 2 % 2 * (kHalfRowFloats / 2) + lane % 2;
#pragma unroll
    for (int across = 0; across < 8; ++across) {
#pragma unroll
      for (int down = 0; down < 2; ++down) {
        float(&own)[4] = acc[down][across];
        if (across * 8 < shape.warp_width()) {
          first[32 * down * (kRowFloats / 2) + 2 * across] = {own[0], own[1]};
          first[(32 * down + 8) * (kRowFloats / 2) + 2 * across] = {own[2], own[3]};
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) own[i] = acc[down + 2][across][i];
      }
    }
  }

  /// Where a piece of K keeps the accumulators of a weight row of the band's first token, or null
  /// past the tile's edge. Its rows are a tile's width long, with the gate's half first.
  TILEPIPE_DEVICE float* partial_at(int split, int weight_row) const {
    const int column = pass_.column + (weight_row & (pass_columns_ - 1));
    if (column >= tile_.columns()) return nullptr;
    return block_.parameters.partials + partial_offset(block_.schedule(), tile_.work, split) +
           row_ * tile_.stage().plan.tile_width + column +
           (weight_row < pass_columns_ ? 0 : tile_.stage().tile_columns.value);
  }

  TILEPIPE_DEVICE void store_partial() const {
    const Share share = share_of(pass_.shape.width);
    float* first = partial_at(tile_.work.split, share.column);
    if (first == nullptr) return;
    const int width = tile_.stage().plan.tile_width;
    Values no_bias;
    load_bias(no_bias, {}, share);
#pragma unroll 1
    for (int row = share.row; row < rows_; row += share.row_step) {
      Values values;
      read(values, row, share.column, no_bias);
      auto* target = reinterpret_cast<float4*>(first + row * width);
      __stcg(target, {values[0], values[1], values[2], values[3]});
      __stcg(target + 1, {values[4], values[5], values[6], values[7]});
    }
  }

  /// Adds the other pieces of K in their order. A batch's loads are on their way together, be they
  /// of several pieces or of several rows.
  TILEPIPE_DEVICE void add_partials() const {
    constexpr int kBatch = 4;
    const Share share = share_of(pass_.shape.width);
    const float* first = partial_at(0, share.column);
    if (first == nullptr) return;
    const int width = tile_.stage().plan.tile_width;
    const int piece_floats = block_.schedule().partial_rows * tile_.stage().product_width;
    const int splits = tile_.work.split;
#pragma unroll 1
    for (int row = share.row, split = 0; row < rows_;) {
      int rows[kBatch];
      float4 loaded[kBatch][2];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        rows[i] = row;
        const auto* source = reinterpret_cast<const float4*>(first + split * piece_floats +
                                                             smaller(row, rows_ - 1) * width);
        loaded[i][0] = __ldcg(source);
        loaded[i][1] = __ldcg(source + 1);
        split = split + 1 < splits ? split + 1 : 0;
        if (split == 0) row += share.row_step;
      }
#pragma unroll
      for (int i = 0; i < 2 * kBatch; ++i) {
        if (rows[i / 2] >= rows_) break;
        float4& own = accumulators_at(rows[i / 2], share.column)[i % 2 * (kHalfRowFloats / 4)];
        const float4 other = loaded[i / 2][i % 2];
        own = {own.x + other.x, own.y + other.y, own.z + other.z, own.w + other.w};
      }
    }
  }

  TILEPIPE_DEVICE bool has_residual() const {
    return tile_.work.is_finisher && tile_.extras().residual.data != nullptr;
  }
  static TILEPIPE_DEVICE int residual_offset(int row, int column) {
    return kResidualStart + (row * kWide.width + column) * static_cast<int>(kElementBytes);
  }
  TILEPIPE_DEVICE std::uint16_t* start_in(const Strided& matrix, const Share& share) const {
    return matrix.data + (tile_.first_row() + row_ + share.row) * matrix.stride +
           (tile_.first_column() + pass_.column + share.column);
  }
  TILEPIPE_DEVICE int columns_of(const Share& share) const {
    return smaller(tile_.columns() - pass_.column - share.column, kPieceValues);
  }

  /// Each thread copies the pieces that it will add itself.
  TILEPIPE_DEVICE void copy_residual() const {
    const Share share = share_of(pass_columns_);
    const int columns = columns_of(share);
    const Strided& residual = tile_.extras().residual;
    const std::uint16_t* source = start_in(residual, share);
#pragma unroll 1
    for (int row = share.row; row < rows_;
         row += share.row_step, source += share.row_step * residual.stride) {
      ptx::copy_part_if(columns > 0, block_.buffer_address() + residual_offset(row, share.column),
                        source, columns * kElementBytes);
    }
    ptx::close_copy_group();
  }

  /// A poisoned block's bias is NaN.
  TILEPIPE_DEVICE void load_bias(Values& values, const Strided& bias, const Share& share) const {
#pragma unroll
    for (float& value : values) value = block_.is_poisoned ? poison() : 0.0F;
    if (bias.data == nullptr) return;
    const std::uint16_t* source =
        bias.data + tile_.work.weight * tile_.extras().expert_strides.bias +
        (tile_.first_column() + pass_.column + share.column) * bias.stride;
    std::uint32_t pairs[kPieceValues / 2] = {};
    const int columns = columns_of(share);
#pragma unroll
    for (int i = 0; i < kPieceValues; ++i, source += bias.stride) {
      pairs[i / 2] |= std::uint32_t{i < columns ? __ldca(source) : std::uint16_t{0}} << i % 2 * 16;
    }
    add_piece(block_.element(), values, {pairs[0], pairs[1], pairs[2], pairs[3]});
  }

  template <typename Action>
  static TILEPIPE_DEVICE void each_value(Action action) {
#pragma unroll
    for (int i = 0; i < kRowsAtOnce * kPieceValues; ++i) action(i / kPieceValues, i % kPieceValues);
  }

  /// A last piece is stored whole: an output that ends inside one lies in the workspace.
  TILEPIPE_DEVICE void store_output() const {
    const Share share = share_of(pass_columns_);
    if (columns_of(share) <= 0) return;
    const StageExtras& extras = tile_.extras();
    const ClampSteps& clamp = block_.parameters.clamp;
    const bool is_gated = tile_.is_gated();
    const bool adds_residual = has_residual();
    const Activation activation = extras.activation;
    Values first_bias;
    Values up_bias;
    load_bias(first_bias, is_gated ? extras.gate_bias : extras.bias, share);
    load_bias(up_bias, is_gated ? extras.bias : Strided{}, share);
    if (adds_residual) ptx::wait_for_copy_groups<0>();

    std::uint16_t* target = start_in(tile_.product().output, share);
    const std::int64_t target_step = share.row_step * tile_.product().output.stride;
#pragma unroll 1
    for (int first = share.row; first < rows_; first += kRowsAtOnce * share.row_step) {
      const auto each_row = [&](auto action) {
#pragma unroll
        for (int i = 0; i < kRowsAtOnce; ++i) {
          const int row = first + i * share.row_step;
          action(i, row < rows_ ? row : first);
        }
      };
      Rows values;
      Rows up = {};
      each_row([&](int i, int row) { read(values[i], row, share.column, first_bias); });
      if (is_gated) {
        each_row([&](int i, int row) { read(up[i], row, pass_columns_ + share.column, up_bias); });
        if (clamp.is_needed) each_value([&](int i, int j) { clamp.apply(values[i][j], up[i][j]); });
      } else if (adds_residual) {
        each_row([&](int i, int row) {
          const std::uint8_t* piece = block_.shared.buffer + residual_offset(row, share.column);
          add_piece(block_.element(), values[i], *reinterpret_cast<const uint4*>(piece));
        });
      }
      with_activation(activation, [&](auto constant) {
        each_value([&](int i, int j) { values[i][j] = activate<constant.value>(values[i][j]); });
      });
      if (is_gated) each_value([&](int i, int j) { values[i][j] *= up[i][j]; });
#pragma unroll
      for (int i = 0; i < kRowsAtOnce; ++i, target += target_step) {
        const uint4 piece = pack_piece(block_.element(), values[i]);
        if (first + i * share.row_step < rows_) __stcg(reinterpret_cast<uint4*>(target), piece);
      }
    }
  }

  Block& block_;
  const Tile& tile_;
  const Pass& pass_;
  int row_;
  int rows_;
  int pass_columns_;
};

}  // namespace tilepipe::kernels::portable
