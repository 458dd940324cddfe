// What every step of the ladder computes, and the pieces that they share.
#pragma once

namespace tilepipe::studies {

/// Every tile's size divides it.
inline constexpr int kLargestTile = 128;

/// C = A B, all n x n and row-major. A and B are padded with zeros to `stride` x `stride`, a
/// multiple of kLargestTile, and C has as much room. So no kernel needs code for the edges.
template <typename Value>
struct Product {
  const Value* a;
  const Value* b;
  Value* c;
  int n;
  int stride;
};

/// Four floats as one 128-bit access.
__device__ inline void copy_four(float* to, const float* from) {
  *reinterpret_cast<float4*>(to) = *reinterpret_cast<const float4*>(from);
}

__device__ inline unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

/// Starts a copy to shared memory that passes through no register. Those of 16 bytes bypass L1.
template <int kBytes>
__device__ void copy_async(void* shared, const void* global) {
  static_assert(kBytes == 4 || kBytes == 16);
  if constexpr (kBytes == 4) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(shared)),
                 "l"(global)
                 : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)),
                 "l"(global)
                 : "memory");
  }
}

/// Waits until the copies of all the block's threads have arrived.
__device__ inline void await_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

/// Part of a column of A and of a row of B: kRows + kColumns loads feed kRows x kColumns terms.
template <int kRows, int kColumns>
struct alignas(16) Factors {
  float a[kRows];
  float b[kColumns];

  __device__ void add_products_to(float (&accumulators)[kRows][kColumns]) const {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int j = 0; j < kColumns; ++j) accumulators[i][j] += a[i] * b[j];
    }
  }
};

}  // namespace tilepipe::studies
