// Arrays on the GPU, random values for them, and the FP64 reference that results are checked by.
#pragma once

#include <cuda_bf16.h>

#include <cmath>
#include <cstdint>
#include <vector>

#include "backend/buffer.hpp"
#include "core/arithmetic.hpp"
#include "kernels/random_normal.hpp"
#include "lab.hpp"

namespace tilepipe::studies {

using BFloat16 = __nv_bfloat16;

inline constexpr int kBlockThreads = 256;

inline unsigned blocks_for(std::int64_t items, int items_per_block = kBlockThreads) {
  return static_cast<unsigned>((items + items_per_block - 1) / items_per_block);
}

__device__ inline std::int64_t thread_index() {
  return std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

/// Copies share their memory, so a launch can keep the arrays that it uses.
template <typename Value>
class Array {
 public:
  /// It starts as NaN, so a value that is never written fails its check.
  Array(const Lab& lab, std::int64_t size) : buffer_(lab.settings.device, size * sizeof(Value)) {
    poison();
  }
  Array(const Lab& lab, const std::vector<Value>& values) : Array(lab, std::ssize(values)) {
    buffer_.upload(values.data(), buffer_.bytes());
  }

  Value* data() const { return static_cast<Value*>(buffer_.data()); }
  std::int64_t size() const { return static_cast<std::int64_t>(buffer_.bytes() / sizeof(Value)); }
  void poison() const { buffer_.fill(0xFF); }

  std::vector<Value> to_host() const {
    std::vector<Value> values(size());
    buffer_.download(values.data(), buffer_.bytes());
    return values;
  }

 private:
  mutable Buffer buffer_;
};

/// A different one for every call, and in every run.
std::uint32_t fresh_seed();

/// Roughly normal values, times `scale`.
Array<float> random_array(const Lab& lab, std::int64_t size, float scale = 1);
/// For results that are exact in any order.
std::vector<unsigned> random_words(std::int64_t size);

template <typename To, typename From>
__global__ void convert(const From* from, To* to, std::int64_t size) {
  if (thread_index() < size) to[thread_index()] = static_cast<float>(from[thread_index()]);
}

template <typename To, typename From>
Array<To> converted(const Lab& lab, const Array<From>& from) {
  const Array<To> to(lab, from.size());
  lab.run([&](cudaStream_t stream) {
    convert<<<blocks_for(to.size()), kBlockThreads, 0, stream>>>(from.data(), to.data(), to.size());
  });
  return to;
}

/// a b for views of doubles, row-major and without gaps.
Array<double> reference_product(const Lab& lab, const ConstMatrix& a, const ConstMatrix& b);

/// The norm of the difference over that of `expected`, whose rows have no gaps. It is NaN if a
/// result is.
template <typename Value>
double relative_error(const Lab& lab, const Value* result, const Array<double>& expected,
                      std::int64_t columns = 1, std::int64_t row_stride = 1);

template <typename Value>
double count_wrong(const Value* result, const std::vector<Value>& expected) {
  std::int64_t wrong = 0;
  for (std::size_t i = 0; i < expected.size(); ++i) wrong += !(result[i] == expected[i]);
  return static_cast<double>(wrong);
}

}  // namespace tilepipe::studies
