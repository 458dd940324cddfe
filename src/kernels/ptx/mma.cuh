// The warp-level matrix instructions that every GPU since Ampere has.
#pragma once

#include <cstdint>

#include "tilepipe/types.hpp"

namespace tilepipe::ptx {

/// A thread's share of 16 x 16 values, as four matrices of 8 x 8.
struct Fragment {
  std::uint32_t words[4];
};

/// Each lane names one row of 16 bytes in shared memory, and eight lanes in a row name a matrix.
template <bool kTransposes>
__device__ __forceinline__ void load_fragment(Fragment& fragment, std::uint32_t address) {
  std::uint32_t* words = fragment.words;
  if constexpr (kTransposes) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address)
                 : "memory");
  }
}

#define TILEPIPE_MMA(type)                                                                       \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                            \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"            \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                      \
               : "r"(rows.words[0]), "r"(rows.words[1]), "r"(rows.words[2]), "r"(rows.words[3]), \
                 "r"(columns.words[2 * half]), "r"(columns.words[2 * half + 1]))

/// Adds the product of 16 rows and the first or second 8 of `columns`, over 16 of K.
template <DType kDType>
__device__ __forceinline__ void multiply_add(float (&sums)[4], const Fragment& rows,
                                             const Fragment& columns, int half) {
  if constexpr (kDType == DType::kBFloat16) {
    TILEPIPE_MMA("bf16");
  } else {
    TILEPIPE_MMA("f16");
  }
}

#undef TILEPIPE_MMA

}  // namespace tilepipe::ptx
