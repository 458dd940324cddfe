// Where the FP32 scales of a tile of FP8 weights lie.
#pragma once

#include "core/scales.hpp"
#include "kernels/hopper/policies.cuh"

namespace tilepipe::kernels::hopper {

/// A tile's weight rows come in runs of so many, each of which lies in one weight.
inline constexpr int kRunRows = 64;

/// One of a tile's weight rows, which are the gate's and then the others.
struct WeightRow {
  TILEPIPE_DEVICE WeightRow(const Tile& tile, const ScaleSource& gate, const ScaleSource& other,
                            int in_tile) {
    const StageSchedule& stage = tile.stage;
    const int gate_rows = tile.is_gated ? stage.tile_columns.value : 0;
    const bool is_gate = in_tile < gate_rows;
    // Field by field: a choice between addresses of parameters would take them off their fast path.
    const auto pick = [&](auto ScaleSource::*field) {
      return is_gate ? +(gate.*field) : +(other.*field);
    };
    source = {
        pick(&ScaleSource::data),           pick(&ScaleSource::expert_stride),
        pick(&ScaleSource::row_stride),     pick(&ScaleSource::column_stride),
        pick(&ScaleSource::first_row),      static_cast<std::int16_t>(pick(&ScaleSource::row_step)),
        pick(&ScaleSource::is_per_row) != 0};
    // Rows past the edge are zeros, so any scale of the tensor will do.
    const int column = tile.first_column() + in_tile - (is_gate ? 0 : gate_rows);
    stored_row = source.first_row + smaller(column, stage.outputs - 1) * source.row_step;
    matrix = tile.work.weight;
  }

  /// The row's first scale, where 2^row_shift rows share theirs.
  TILEPIPE_DEVICE const float* scales(int row_shift) const {
    return static_cast<const float*>(source.data) + matrix * source.expert_stride +
           (stored_row >> row_shift) * source.row_stride;
  }

  ScaleSource source;
  int stored_row;
  int matrix;
};

}  // namespace tilepipe::kernels::hopper
