// A tile's tokens in shared memory, a chunk of K at a time.
#pragma once

#include "kernels/common/element.cuh"
#include "kernels/gemv/parameters.hpp"
#include "kernels/ptx/async_copy.cuh"
#include "kernels/ptx/tma.cuh"

namespace tilepipe::kernels::gemv {

inline constexpr int kThreads = 32 * kGemvWarps;
inline constexpr int kChunkPieces = 64;

union alignas(128) Shared {
  uint4 chunks[2][kGemvTokens][kChunkPieces];
  float partials[kGemvWarps][16][32];
};

/// In a step, each of a row's four lanes takes kLanePieces that follow one another.
template <int kLanePieces>
class TokenChunks {
 public:
  static constexpr int kSteps = kChunkPieces / (4 * kLanePieces);

  TILEPIPE_DEVICE TokenChunks(const Parameters& parameters, Shared& shared, const RasterBand& tile)
      : input_(parameters.input),
        shared_(shared),
        tokens_(tile.rows),
        row_(tile.first_row + min(static_cast<int>(threadIdx.x % 32), tile.rows - 1)) {
    if (parameters.gathers) row_ = __ldcg(parameters.routing.token_of_row + row_);
  }

  /// Rows past the last token keep what they held, which reaches only their own results.
  TILEPIPE_DEVICE void request(int chunk) const {
    const int pieces = static_cast<int>(input_.columns / kPieceValues);
    if (chunk * kChunkPieces >= pieces) return;
#pragma unroll 1
    for (int token = threadIdx.x / 32; token < tokens_; token += kGemvWarps) {
      const uint4* source = static_cast<const uint4*>(input_.data) +
                            __shfl_sync(~0U, row_, token) * (input_.row_stride / kPieceValues);
#pragma unroll
      for (int half = 0; half < kChunkPieces / 32; ++half) {
        const int own = 32 * half + threadIdx.x % 32;
        const int piece = chunk * kChunkPieces + own;
        ptx::copy_part_if(1, address(chunk, token, own), source + min(piece, pieces - 1),
                          piece < pieces ? kPieceBytes : 0);
      }
    }
    ptx::close_copy_group();
  }

  /// Call it from the whole block, ahead of that chunk's steps.
  TILEPIPE_DEVICE void enter(int chunk) const {
    ptx::wait_for_copy_groups<0>();
    __syncthreads();
    request(chunk + 1);
  }

  /// Of this lane's first piece of a step. That of its piece i differs by `^ 16 * i`.
  TILEPIPE_DEVICE std::uint32_t address(unsigned step) const {
    const int lane = threadIdx.x % 32;
    return address(step / kSteps, lane / 4, (step % kSteps * 4 + lane % 4) * kLanePieces);
  }

 private:
  /// Eight lanes read from two tokens and meet in no bank. A piece stays in its 128 bytes, since a
  /// copy that scatters further asks L2 for each piece apart.
  TILEPIPE_DEVICE std::uint32_t address(unsigned chunk, unsigned token, unsigned piece) const {
    const unsigned key = kLanePieces == 4 ? token % 2 * 2 + piece / 8 % 2 : token % 2;
    return ptx::shared_address(&shared_.chunks[chunk % 2][token][piece ^ key]);
  }

  const ConstMatrix& input_;
  Shared& shared_;
  int tokens_;
  int row_;  ///< Of the token with this lane's number.
};

}  // namespace tilepipe::kernels::gemv
