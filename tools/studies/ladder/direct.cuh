// The ladder's first steps on the GPU, which read their operands straight from global memory.
#pragma once

#include "ladder/product.cuh"

namespace tilepipe::studies {

/// A thread for each result, in blocks of 32 x 32. Lanes that go down a column read 32 rows of A at
/// once, a sector of each. Lanes along a row share a value of A and read one line of B.
template <bool kCoalesced>
__global__ void product_by_elements(Product<float> product) {
  const int row = blockIdx.y * 32 + (kCoalesced ? threadIdx.y : threadIdx.x);
  const int column = blockIdx.x * 32 + (kCoalesced ? threadIdx.x : threadIdx.y);
  float sum = 0;
  for (int k = 0; k < product.n; ++k) {
    sum += product.a[row * product.stride + k] * product.b[k * product.stride + column];
  }
  product.c[row * product.stride + column] = sum;
}

/// A thread keeps V x V accumulators in registers, so each value that it loads serves V terms.
template <int kV>
__global__ void product_by_register_tiles(Product<float> product) {
  const int row = (blockIdx.y * blockDim.y + threadIdx.y) * kV;
  const int column = (blockIdx.x * blockDim.x + threadIdx.x) * kV;
  float accumulators[kV][kV] = {};
#pragma unroll 2
  for (int k = 0; k < product.n; ++k) {
    Factors<kV, kV> factors;
    for (int i = 0; i < kV; ++i) factors.a[i] = product.a[(row + i) * product.stride + k];
    for (int j = 0; j < kV; j += 4) {
      copy_four(&factors.b[j], &product.b[k * product.stride + column + j]);
    }
    factors.add_products_to(accumulators);
  }
  for (int i = 0; i < kV; ++i) {
    for (int j = 0; j < kV; ++j)
      product.c[(row + i) * product.stride + column + j] = accumulators[i][j];
  }
}

}  // namespace tilepipe::studies
