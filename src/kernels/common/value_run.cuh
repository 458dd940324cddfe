// Moves one thread's run of neighbouring values between a strided view and registers: 16 bytes at a
// time where the run is whole, dense and aligned, and otherwise one by one.
#pragma once

#include <cstdint>
#include <cstring>

#include "core/scales.hpp"
#include "kernels/common/element.cuh"

namespace tilepipe::kernels {

inline constexpr int kRunValues = 16;

template <typename Element>
struct Run {
  Element values[kRunValues];
};

template <typename View>
__device__ __forceinline__ bool contains(const View& view, fp8::Position at) {
  return at.row < view.rows && at.column < view.columns;
}

template <typename View>
__device__ __forceinline__ bool is_vector(const View& view, fp8::Position at, const void* first) {
  return view.column_stride == 1 && at.column + kRunValues <= view.columns &&
         reinterpret_cast<std::uintptr_t>(first) % sizeof(uint4) == 0;
}

/// What lies outside the view reads as zero.
template <typename Element>
__device__ __forceinline__ Run<Element> load_run(const ConstMatrices& view, fp8::Position at) {
  Run<Element> run{};
  if (!contains(view, at)) return run;
  const Element* first = static_cast<const Element*>(view.data) + fp8::offset_in(view, at);
  if (is_vector(view, at, first)) {
    uint4 vectors[sizeof(run) / sizeof(uint4)];
#pragma unroll
    for (int i = 0; i < sizeof(run) / sizeof(uint4); ++i) {
      vectors[i] = __ldg(reinterpret_cast<const uint4*>(first) + i);
    }
    memcpy(&run, vectors, sizeof(run));
  } else {
#pragma unroll
    for (int i = 0; i < kRunValues; ++i) {
      if (at.column + i < view.columns) run.values[i] = first[i * view.column_stride];
    }
  }
  return run;
}

/// What lies outside the view is dropped.
template <typename Element>
__device__ __forceinline__ void store_run(const Matrices& view, fp8::Position at,
                                          const Run<Element>& run) {
  if (!contains(view, at)) return;
  Element* first = static_cast<Element*>(view.data) + fp8::offset_in(view, at);
  if (is_vector(view, at, first)) {
    uint4 vectors[sizeof(run) / sizeof(uint4)];
    memcpy(vectors, &run, sizeof(run));
#pragma unroll
    for (int i = 0; i < sizeof(run) / sizeof(uint4); ++i) {
      __stwb(reinterpret_cast<uint4*>(first) + i, vectors[i]);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kRunValues; ++i) {
      if (at.column + i < view.columns) first[i * view.column_stride] = run.values[i];
    }
  }
}

template <typename Element, typename Function>
__device__ __forceinline__ auto transform(const Run<Element>& run, Function function) {
  Run<decltype(function(Element{}))> result;
#pragma unroll
  for (int i = 0; i < kRunValues; ++i) result.values[i] = function(run.values[i]);
  return result;
}

__device__ __forceinline__ Run<float> load_wide(const ConstMatrices& view, WideType type,
                                                fp8::Position at) {
  if (type == WideType::kFloat32) return load_run<float>(view, at);
  return transform(load_run<std::uint16_t>(view, at),
                   [&](std::uint16_t bits) { return widen(fp8::dtype_of(type), bits); });
}

__device__ __forceinline__ void store_wide(const Matrices& view, WideType type, fp8::Position at,
                                           const Run<float>& run) {
  if (type == WideType::kFloat32) return store_run(view, at, run);
  store_run(view, at,
            transform(run, [&](float value) { return narrow(fp8::dtype_of(type), value); }));
}

}  // namespace tilepipe::kernels
