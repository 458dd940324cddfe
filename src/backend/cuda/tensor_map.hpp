#pragma once

#include <cuda.h>

#include "core/chain.hpp"

namespace tilepipe::gpu {

/// What L2 brings in for a row of a box. A reader that takes two side by side wants both at once.
enum class Fetch : std::uint8_t {
  kOneBox,
  kTwoBoxes,
  kHalfBoxes,  ///< As kOneBox for two boxes of 64 bytes across, which are swizzled too.
};

/// Describes a matrix with aligned rows to TMA. A box of 128 bytes across is swizzled in shared
/// memory; a narrower one is dense.
CUtensorMap make_tensor_map(const ConstMatrix& matrix, int box_rows, int box_columns,
                            std::int64_t element_bytes = kElementBytes,
                            Fetch fetch = Fetch::kOneBox);

/// The same for `count` such matrices, `stride` elements apart, as the third dimension.
CUtensorMap make_stacked_map(const ConstMatrix& first, int count, std::int64_t stride, int box_rows,
                             int box_columns, std::int64_t element_bytes,
                             Fetch fetch = Fetch::kOneBox);

/// Describes two such 16-bit matrices as one, for boxes of 64 columns in which eight rows of
/// `lower` alternate with the same eight of `higher`. `box_rows` counts the rows of each.
CUtensorMap make_interleaved_map(const ConstMatrix& lower, const ConstMatrix& higher, int box_rows);

}  // namespace tilepipe::gpu
