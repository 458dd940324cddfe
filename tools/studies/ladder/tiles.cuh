// The ladder's FP32 steps from shared-memory tiles on. They are one kernel, whose Tiling turns each
// step's idea on. A block computes L x L outputs, S terms at a time, and a thread V x V of them.
#pragma once

#include "ladder/product.cuh"

namespace tilepipe::studies {

/// Each includes those before it.
enum class Idea { kSharedTiles, kNoBankConflicts, kDoubleBuffering, kWarpTiles };

template <int kTile, int kThreadRows, int kThreadColumns, int kDepth, Idea kIdea = Idea::kWarpTiles>
struct Tiling {
  static constexpr int kL = kTile;
  static constexpr int kRows = kThreadRows;
  static constexpr int kColumns = kThreadColumns;
  static constexpr int kS = kDepth;
  static constexpr bool kAvoidsConflicts = kIdea >= Idea::kNoBankConflicts;
  static constexpr bool kDoubleBuffered = kIdea >= Idea::kDoubleBuffering;
  static constexpr bool kWarpTiled = kIdea >= Idea::kWarpTiles;

  static constexpr int kThreads = (kL / kRows) * (kL / kColumns);
  /// Asking for this many blocks on an SM caps a thread's registers at twice its accumulators, or
  /// at 64.
  static constexpr int kBlocksPerSm =
      32768 / (kRows * kColumns < 32 ? 32 : kRows * kColumns) / kThreads;
};

/// A lies transposed, so that a thread reads four of its rows with one 128-bit load.
template <typename T>
struct alignas(16) SharedTiles {
  /// A warp writes 4 rows of A at 8 depths. The padding puts each depth in other banks.
  float a[T::kS][T::kL + (T::kAvoidsConflicts ? 4 : 0)];
  float b[T::kS][T::kL];
};

/// Cooperative fetching: each thread copies its share of both tiles, whoever will use it.
template <typename T>
class TileFetcher {
 public:
  __device__ explicit TileFetcher(const Product<float>& product)
      : stride_(product.stride),
        a_(product.a + (blockIdx.y * T::kL + a_row_) * stride_ + a_depth_),
        b_(product.b + b_depth_ * stride_ + blockIdx.x * T::kL + b_column_) {}

  __device__ void start_next(SharedTiles<T>& tiles) {
#pragma unroll
    for (int depth = 0; depth < T::kS; depth += T::kThreads / (T::kL / 4)) {
      copy_async<16>(&tiles.b[b_depth_ + depth][b_column_], b_ + depth * stride_);
    }
#pragma unroll
    for (int row = 0; row < T::kL; row += T::kThreads / 8) {
#pragma unroll
      for (int depth = 0; depth < T::kS; depth += 8) {
        copy_async<4>(&tiles.a[a_depth_ + depth][a_row_ + row], a_ + row * stride_ + depth);
      }
    }
    a_ += T::kS;
    b_ += T::kS * stride_;
  }

 private:
  static_assert(T::kS % 8 == 0 && T::kS * T::kL / 4 % T::kThreads == 0);

  // Eight lanes read one sector of a row of A.
  int a_row_ = threadIdx.x / 8;
  int a_depth_ = threadIdx.x % 8;
  int b_depth_ = threadIdx.x / (T::kL / 4);
  int b_column_ = threadIdx.x % (T::kL / 4) * 4;
  int stride_;
  const float* a_;
  const float* b_;
};

/// Which outputs of the block's tile are a thread's: runs of four rows and of four columns.
template <typename T>
class ThreadTile {
 public:
  __device__ ThreadTile() {
    if constexpr (T::kWarpTiled) {
      // A warp is 4 x 8 threads, not 2 x 16, so it reads fewer different values. Among any four
      // lanes two share each address, which halves the cycles of a 128-bit load.
      const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
      row_ = warp / (kAcross / 8) * 4 * T::kRows + (lane / 16 * 2 + lane % 2) * 4;
      column_ = warp % (kAcross / 8) * 8 * T::kColumns + lane / 2 % 8 * 4;
    } else {
      row_ = threadIdx.x / kAcross * T::kRows;
      column_ = threadIdx.x % kAcross * (T::kAvoidsConflicts ? 4 : T::kColumns);
    }
  }

  __device__ void read(const SharedTiles<T>& tiles, int depth,
                       Factors<T::kRows, T::kColumns>& factors) const {
#pragma unroll
    for (int i = 0; i < T::kRows; i += 4) copy_four(&factors.a[i], &tiles.a[depth][row(i)]);
#pragma unroll
    for (int j = 0; j < T::kColumns; j += 4) copy_four(&factors.b[j], &tiles.b[depth][column(j)]);
  }

  /// The stores are volatile to keep them single. A 128-bit store would tie four accumulators to
  /// adjacent registers, and many multiply-adds would then read all three operands from one
  /// register bank.
  __device__ void write(const float (&accumulators)[T::kRows][T::kColumns],
                        const Product<float>& product) const {
    volatile float* tile = product.c + (blockIdx.y * product.stride + blockIdx.x) * T::kL;
#pragma unroll
    for (int i = 0; i < T::kRows; ++i) {
      volatile float* out_row = tile + row(i) * product.stride;
#pragma unroll
      for (int j = 0; j < T::kColumns; ++j) out_row[column(j)] = accumulators[i][j];
    }
  }

 private:
  static constexpr int kAcross = T::kL / T::kColumns;
  static constexpr int kRowStep = T::kWarpTiled ? 4 * 4 : 4;
  /// With adjacent runs, lanes read 32 bytes apart and meet in half of the banks. Interleaving the
  /// threads' runs makes each load of a warp contiguous.
  static constexpr int kColumnStep = T::kWarpTiled ? 8 * 4 : T::kAvoidsConflicts ? kAcross * 4 : 4;

  __device__ int row(int i) const {
    return row_ + i / 4 * kRowStep + i % 4;
  }
  __device__ int column(int j) const {
    return column_ + j / 4 * kColumnStep + j % 4;
  }

  int row_;
  int column_;
};

template <typename T>
__global__ void __launch_bounds__(T::kThreads, T::kBlocksPerSm)
    product_by_tiles(Product<float> product) {
  __shared__ SharedTiles<T> tiles[T::kDoubleBuffered ? 2 : 1];
  TileFetcher<T> fetcher(product);
  const ThreadTile<T> mine;
  Factors<T::kRows, T::kColumns> factors[2];
  float accumulators[T::kRows][T::kColumns] = {};

  if constexpr (!T::kDoubleBuffered) {
    for (int k = 0; k < product.n; k += T::kS) {
      fetcher.start_next(tiles[0]);
      await_copies();
#pragma unroll
      for (int depth = 0; depth < T::kS; ++depth) {
        mine.read(tiles[0], depth, factors[0]);
        factors[0].add_products_to(accumulators);
      }
      __syncthreads();
    }
  } else {
    // The next tiles travel while these are multiplied, and so do the next factors.
    int current = 0;
    fetcher.start_next(tiles[0]);
    await_copies();
    mine.read(tiles[0], 0, factors[0]);
    for (int k = 0; k < product.n; k += T::kS) {
      // All reads of the other buffer came before the last barrier.
      if (k + T::kS < product.n) fetcher.start_next(tiles[current ^ 1]);
#pragma unroll
      for (int depth = 0; depth < T::kS; ++depth) {
        if (depth == T::kS - 1) {
          await_copies();
          current ^= 1;
        }
        mine.read(tiles[current], (depth + 1) % T::kS, factors[(depth + 1) % 2]);
        factors[depth % 2].add_products_to(accumulators);
      }
    }
  }
  mine.write(accumulators, product);
}

/// One instance of the kernel, as a value.
struct TiledKernel {
  void (*kernel)(Product<float>);
  int l;
  int v_rows;
  int v_columns;
  int s;
  int threads;
};

template <typename T>
TiledKernel tiled_kernel() {
  return {product_by_tiles<T>, T::kL, T::kRows, T::kColumns, T::kS, T::kThreads};
}

/// One with more accumulators than a thread has registers.
TiledKernel spilling_kernel();

}  // namespace tilepipe::studies
