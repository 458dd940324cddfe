// The ladder's step to tensor cores: the same double-buffered tiles in BF16, where one instruction
// has a warp multiply 16 x 16 by 16 x 8 into FP32 accumulators.
#pragma once

#include <cuda_bf16.h>

#include "ladder/product.cuh"

namespace tilepipe::studies {

/// Each of a block's 2 x 2 warps computes 64 x 64 outputs.
inline constexpr int kTensorThreads = 128;
inline constexpr int kTensorDepth = 32;

/// With 16 bytes of padding, the eight rows that ldmatrix reads at once lie in different banks.
struct alignas(16) TensorTiles {
  __nv_bfloat16 a[kLargestTile][kTensorDepth + 8];
  __nv_bfloat16 b[kTensorDepth][kLargestTile + 8];
};

__device__ inline void start_tiles(TensorTiles& tiles, const Product<__nv_bfloat16>& product,
                                   int k) {
  const __nv_bfloat16* a = product.a + blockIdx.y * kLargestTile * product.stride + k;
  const __nv_bfloat16* b = product.b + k * product.stride + blockIdx.x * kLargestTile;
#pragma unroll
  for (int first = 0; first < kLargestTile * kTensorDepth; first += 8 * kTensorThreads) {
    const unsigned index = first + 8 * threadIdx.x;
    const unsigned row = index / kTensorDepth, a_depth = index % kTensorDepth;
    const unsigned b_depth = index / kLargestTile, column = index % kLargestTile;
    copy_async<16>(&tiles.a[row][a_depth], a + row * product.stride + a_depth);
    copy_async<16>(&tiles.b[b_depth][column], b + b_depth * product.stride + column);
  }
}

/// Spreads 16 x 16 values over the warp's registers, as mma wants them. Each lane names eight.
template <bool kTransposed>
__device__ void load_fragment(unsigned (&words)[4], const __nv_bfloat16* eight) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(eight)));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(eight)));
  }
}

__device__ inline void multiply_fragments(float (&accumulators)[4], const unsigned (&a)[4],
                                          const unsigned* b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(accumulators[0]), "+f"(accumulators[1]), "+f"(accumulators[2]), "+f"(accumulators[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

static __global__ void __launch_bounds__(kTensorThreads, 2)
    product_on_tensor_cores(Product<__nv_bfloat16> product) {
  __shared__ TensorTiles tiles[2];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int warp_row = warp / 2 * 64, warp_column = warp % 2 * 64;
  float accumulators[4][8][4] = {};

  start_tiles(tiles[0], product, 0);
#pragma unroll 1
  for (int k = 0, current = 0; k < product.n; k += kTensorDepth, current ^= 1) {
    await_copies();
    if (k + kTensorDepth < product.n) start_tiles(tiles[current ^ 1], product, k + kTensorDepth);
#pragma unroll
    for (int depth = 0; depth < kTensorDepth; depth += 16) {
      unsigned a[4][4], b[4][4];
      const int down = lane % 16, across = lane / 16 * 8;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        load_fragment<false>(a[i], &tiles[current].a[warp_row + 16 * i + down][depth + across]);
        load_fragment<true>(b[i], &tiles[current].b[depth + down][warp_column + 16 * i + across]);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
#pragma unroll
        for (int j = 0; j < 8; ++j)
          multiply_fragments(accumulators[i][j], a[i], &b[j / 2][j % 2 * 2]);
      }
    }
  }

  // Of each 16 x 8 tile, a lane holds two neighbours in each of two rows, 8 apart.
  __nv_bfloat16* corner = product.c +
                          (blockIdx.y * kLargestTile + warp_row + lane / 4) * product.stride +
                          blockIdx.x * kLargestTile + warp_column + lane % 4 * 2;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const float* pair = &accumulators[i / 2][j][i % 2 * 2];
      *reinterpret_cast<__nv_bfloat162*>(corner + 8 * i * product.stride + 8 * j) =
          __floats2bfloat162_rn(pair[0], pair[1]);
    }
  }
}

}  // namespace tilepipe::studies
