// The warp-level matrix instructions that every GPU since Ampere has.
#pragma once

#include <cstdint>

#include "kernels/ptx/basics.cuh"
#include "tilepipe/types.hpp"

namespace tilepipe::ptx {

/// A thread's share of 16 x 16 values, as four matrices of 8 x 8.
using Fragment = std::uint32_t[4];

#define TILEPIPE_MMA(type)                                                                       \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                            \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"            \
               : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])                          \
               : "r"(rows[0]), "r"(rows[1]), "r"(rows[2]), "r"(rows[3]), "r"(columns[2 * half]), \
                 "r"(columns[2 * half + 1]))

/// Adds the product of 16 rows and the first or second 8 of `columns`, over 16 of K.
template <DType kDType>
TILEPIPE_DEVICE void multiply_add(float (&acc)[4], const Fragment& rows, const Fragment& columns,
                                  int half) {
  if constexpr (kDType == DType::kBFloat16) {
    TILEPIPE_MMA("bf16");
  } else {
    TILEPIPE_MMA("f16");
  }
}

#undef TILEPIPE_MMA

}  // namespace tilepipe::ptx
