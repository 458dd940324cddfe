// The table of the kernels that are built. It also serves to look one up.
#pragma once

#include <tuple>

#include "kernels/hopper/formats/fp8.cuh"
#include "kernels/hopper/formats/sixteen_bit.cuh"
#include "kernels/hopper/formats/widened.cuh"
#include "kernels/hopper/kernel.cuh"
#include "kernels/hopper/operations/chain.cuh"
#include "kernels/hopper/operations/experts.cuh"
#include "kernels/hopper/operations/groups.cuh"
#include "kernels/hopper/operations/linked_chain.cuh"

namespace tilepipe::kernels::hopper {

using Bf16 = SixteenBitFormat<DType::kBFloat16>;
using Fp16 = SixteenBitFormat<DType::kFloat16>;
using Mxfp8 = WidenedFormat<MainLoop::kMxfp8>;
using FourBit = WidenedFormat<MainLoop::k4Bit>;
using NarrowFourBit = WidenedFormat<MainLoop::k4Bit, kTileRows>;
inline constexpr bool kPlain = false;
inline constexpr bool kProbed = true;

/// A launch takes the first row that serves it. One with probes also serves launches without.
// clang-format off
using Variants = std::tuple<
    Kernel<Bf16,              ChainOperation,       kPlain>,
    Kernel<Bf16,              LinkedChainOperation, kPlain>,
    Kernel<Bf16,              LinkedChainOperation, kProbed>,
    Kernel<Bf16,              ExpertsOperation,     kPlain>,
    Kernel<Bf16,              ExpertsOperation,     kProbed>,
    Kernel<Bf16,              GroupsOperation,      kProbed>,
    Kernel<Fp16,              ChainOperation,       kPlain>,
    Kernel<Fp16,              LinkedChainOperation, kPlain>,
    Kernel<Fp16,              LinkedChainOperation, kProbed>,
    Kernel<Fp16,              ExpertsOperation,     kPlain>,
    Kernel<Fp16,              ExpertsOperation,     kProbed>,
    Kernel<Fp16,              GroupsOperation,      kProbed>,
    Kernel<Fp8WeightFormat,   ChainOperation,       kPlain>,
    Kernel<Fp8WeightFormat,   LinkedChainOperation, kProbed>,
    Kernel<Fp8WeightFormat,   ExpertsOperation,     kProbed>,
    Kernel<Mxfp8,             ChainOperation,       kPlain>,
    Kernel<Mxfp8,             LinkedChainOperation, kProbed>,
    Kernel<Mxfp8,             ExpertsOperation,     kProbed>,
    Kernel<FourBit,           ChainOperation,       kPlain>,
    Kernel<FourBit,           LinkedChainOperation, kProbed>,
    Kernel<NarrowFourBit,     ExpertsOperation,     kProbed>>;
// clang-format on

/// The rows are dealt out to `kShards` files, which compile side by side. A row of another shard is
/// left to that one's find_kernel().
template <int kShard, int kShards, int kRow = 0>
const void* find_row(const Variant& variant) {
  if constexpr (kRow < std::tuple_size_v<Variants>) {
    using Row = std::tuple_element_t<kRow, Variants>;
    if (!Row::serves(variant)) return find_row<kShard, kShards, kRow + 1>(variant);
    if constexpr (kRow % kShards == kShard) {
      return reinterpret_cast<const void*>(&chain_kernel<Row>);
    } else {
      return find_kernel<kRow % kShards>(variant);
    }
  } else {
    return nullptr;
  }
}

}  // namespace tilepipe::kernels::hopper
