#include <chrono>

#include "arrays.cuh"

namespace tilepipe::studies {
namespace {

constexpr int kReferenceTile = 16;

__global__ void end_counted_group() {}

__global__ void draw_normal(float* values, std::int64_t size, float scale, std::uint32_t seed) {
  const std::int64_t index = thread_index();
  if (index < size) values[index] = scale * kernels::random_normal(seed, index);
}

__device__ double value_or_zero(const ConstMatrix& matrix, std::int64_t row, std::int64_t column) {
  if (row >= matrix.rows || column >= matrix.columns) return 0;
  const auto* values = static_cast<const double*>(matrix.data);
  return values[row * matrix.row_stride + column * matrix.column_stride];
}

__global__ void multiply_doubles(ConstMatrix a, ConstMatrix b, double* c) {
  __shared__ double a_tile[kReferenceTile][kReferenceTile];
  __shared__ double b_tile[kReferenceTile][kReferenceTile];
  const std::int64_t row = blockIdx.y * kReferenceTile + threadIdx.y;
  const std::int64_t column = blockIdx.x * kReferenceTile + threadIdx.x;
  double sum = 0;
#pragma unroll 1
  for (int k = 0; k < a.columns; k += kReferenceTile) {
    a_tile[threadIdx.y][threadIdx.x] = value_or_zero(a, row, k + threadIdx.x);
    b_tile[threadIdx.y][threadIdx.x] = value_or_zero(b, k + threadIdx.y, column);
    __syncthreads();
    for (int i = 0; i < kReferenceTile; ++i) sum += a_tile[threadIdx.y][i] * b_tile[i][threadIdx.x];
    __syncthreads();
  }
  if (row < a.rows && column < b.columns) c[row * b.columns + column] = sum;
}

/// Adds the squares of the differences to sums[0], and those of the expected values to sums[1].
template <typename Value>
__global__ void add_squares(const Value* result, const double* expected, unsigned size,
                            unsigned columns, unsigned row_stride, double* sums) {
  double errors = 0;
  double squares = 0;
#pragma unroll 1
  for (unsigned i = thread_index(); i < size; i += gridDim.x * blockDim.x) {
    const float value = result[i / columns * row_stride + i % columns];
    errors += (value - expected[i]) * (value - expected[i]);
    squares += expected[i] * expected[i];
  }
  atomicAdd(&sums[0], errors);
  atomicAdd(&sums[1], squares);
}

}  // namespace

void mark_end_of_group() {
  end_counted_group<<<1, 1>>>();
}

std::uint32_t fresh_seed() {
  static auto next =
      static_cast<std::uint32_t>(std::chrono::steady_clock::now().time_since_epoch().count());
  return next++;
}

Array<float> random_array(const Lab& lab, std::int64_t size, float scale) {
  const Array<float> values(lab, size);
  lab.run([&](cudaStream_t stream) {
    draw_normal<<<blocks_for(size), kBlockThreads, 0, stream>>>(values.data(), size, scale,
                                                                fresh_seed());
  });
  return values;
}

std::vector<unsigned> random_words(std::int64_t size) {
  std::vector<unsigned> words(size);
  std::uint64_t state = fresh_seed();
  for (unsigned& word : words) {
    state = state * 6364136223846793005 + 1442695040888963407;
    word = state >> 32;
  }
  return words;
}

Array<double> reference_product(const Lab& lab, const ConstMatrix& a, const ConstMatrix& b) {
  const Array<double> c(lab, a.rows * b.columns);
  const dim3 grid(blocks_for(b.columns, kReferenceTile), blocks_for(a.rows, kReferenceTile));
  lab.run([&](cudaStream_t stream) {
    multiply_doubles<<<grid, dim3(kReferenceTile, kReferenceTile), 0, stream>>>(a, b, c.data());
  });
  return c;
}

template <typename Value>
double relative_error(const Lab& lab, const Value* result, const Array<double>& expected,
                      std::int64_t columns, std::int64_t row_stride) {
  const Array<double> sums(lab, std::vector<double>(2));
  lab.run([&](cudaStream_t stream) {
    add_squares<<<lab.gpu.multiProcessorCount, kBlockThreads, 0, stream>>>(
        result, expected.data(), expected.size(), columns, row_stride, sums.data());
  });
  const std::vector<double> totals = sums.to_host();
  return std::sqrt(totals[0] / totals[1]);
}

template double relative_error(const Lab&, const float*, const Array<double>&, std::int64_t,
                               std::int64_t);
template double relative_error(const Lab&, const BFloat16*, const Array<double>&, std::int64_t,
                               std::int64_t);

}  // namespace tilepipe::studies
