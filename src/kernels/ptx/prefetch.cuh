#pragma once

namespace tilepipe::ptx {

/// Asks L2 for the 128 bytes around an address.
__device__ __forceinline__ void prefetch_line(const void* source) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(source)));
}

}  // namespace tilepipe::ptx
