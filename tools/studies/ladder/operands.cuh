// Random operands for the ladder, with their reference, and the launches that multiply them.
#pragma once

#include <type_traits>

#include "arrays.cuh"
#include "baselines.hpp"
#include "ladder/tiles.cuh"

namespace tilepipe::studies {

template <typename Value>
struct Operands {
  static constexpr bool kIsFloat = std::is_same_v<Value, float>;
  /// TF32 would be near 3e-4. A BF16 result is rounded once, which gives 1.7e-3.
  static constexpr double kErrorLimit = kIsFloat ? 1e-5 : 2.5e-3;

  Lab& lab;
  int n;
  int stride = round_up(n, kLargestTile);
  Array<Value> a = padded_random();
  Array<Value> b = padded_random();
  Array<Value> c{lab, stride* stride};

  double flops() const { return 2.0 * n * n * n; }
  Matrix view(void* values) const { return {values, n, n, stride}; }

  Array<double> reference() const {
    return reference_product(lab, view(converted<double>(lab, a).data()),
                             view(converted<double>(lab, b).data()));
  }

  double check(const std::string& subject, const Launch& launch,
               const Array<double>& expected) const {
    c.poison();
    lab.run(launch);
    const double error = relative_error(lab, c.data(), expected, n, stride);
    lab.check(text("%s at N = %d", subject.c_str(), n), error, kErrorLimit);
    return error;
  }

  /// Each block computes `tile` x `tile` results.
  Launch by(void (*kernel)(Product<Value>), int tile, dim3 threads) const {
    const dim3 grid(blocks_for(n, tile), blocks_for(n, tile));
    const Product<Value> product{a.data(), b.data(), c.data(), n, stride};
    return [=](cudaStream_t stream) { kernel<<<grid, threads, 0, stream>>>(product); };
  }
  Launch by(const TiledKernel& tiled) const { return by(tiled.kernel, tiled.l, tiled.threads); }

  Launch by_cublas() const {
    return cublas_product(lab, kIsFloat ? WideType::kFloat32 : WideType::kBFloat16, view(a.data()),
                          view(b.data()), view(c.data()));
  }

  Launch by_library() const {
    return library_product(lab, view(a.data()), view(b.data()), view(c.data()));
  }

  Array<Value> padded_random() const {
    const Array<Value> values = converted<Value>(lab, random_array(lab, stride * stride));
    if (n == stride) return values;
    lab.run([&](cudaStream_t stream) {
      const std::size_t row_bytes = stride * sizeof(Value);
      cudaMemset2DAsync(values.data() + n, row_bytes, 0, (stride - n) * sizeof(Value), n, stream);
      cudaMemsetAsync(values.data() + n * stride, 0, (stride - n) * row_bytes, stream);
    });
    return values;
  }
};

}  // namespace tilepipe::studies
