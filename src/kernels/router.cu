#include "kernels/common/choose_experts.cuh"
#include "kernels/ptx/mma.cuh"
#include "kernels/router.hpp"

namespace tilepipe::kernels {
namespace {

constexpr int kRouterWarps = 8;
constexpr int kRouterThreads = 32 * kRouterWarps;
/// A block's tokens, its experts, and the columns that a warp takes at a time.
constexpr int kLogitTile = 32;

/// Rows past the end repeat the last, and columns past it are zeros.
__device__ __forceinline__ void load_masked(const ConstMatrix& view, std::int64_t row, int column,
                                            ptx::Fragment& words) {
  const int left = static_cast<int>(view.columns) - column;
  const auto* first = static_cast<const std::uint16_t*>(view.data) +
                      smaller(row, view.rows - 1) * view.row_stride + (left > 0 ? column : 0);
  const uint4 piece = __ldcg(reinterpret_cast<const uint4*>(first));
  const std::uint32_t pairs[] = {piece.x, piece.y, piece.z, piece.w};
#pragma unroll
  for (int i = 0; i < 4; ++i)
    words[i] = pairs[i] & (left > 2 * i + 1 ? ~0U : left > 2 * i ? 0xFFFFU : 0U);
}

/// The warps share out K, the same way at any count of tokens. Both operands go straight to
/// registers, in an order along K of their own.
template <DType kDType>
__global__ __launch_bounds__(kRouterThreads,
                             1) void logit_kernel(const __grid_constant__ LogitProduct product) {
  constexpr int kOctets = kLogitTile / 8;
  __shared__ float partials[kRouterWarps][kLogitTile][kLogitTile + 1];
  const int warp = threadIdx.x / 32;
  const int row = threadIdx.x % 32 / 4;
  const int quarter = threadIdx.x % 4;
  const std::int64_t first_token = std::int64_t{blockIdx.x} * kLogitTile;
  const int first_expert = blockIdx.y * kLogitTile;
  ptx::wait_and_admit_next_kernel();
  float acc[kOctets / 2][kOctets][4] = {};
#pragma unroll 2
  for (std::int64_t k = warp * kLogitTile; k < product.x.columns; k += kRouterWarps * kLogitTile) {
    const int column = static_cast<int>(k) + quarter * kPieceValues;
    ptx::Fragment tokens[kOctets];
    ptx::Fragment weights[kOctets];
#pragma unroll
    for (int i = 0; i < kOctets; ++i) {
      load_masked(product.x, first_token + 8 * i + row, column, tokens[i]);
      load_masked(product.weight, first_expert + 8 * i + row, column, weights[i]);
    }
#pragma unroll
    for (int i = 0; i < kOctets; ++i) {
      const auto& upper = tokens[i / 2 * 2];
      const auto& lower = tokens[i / 2 * 2 + 1];
      const int half = i % 2;
      const ptx::Fragment rows{upper[2 * half], lower[2 * half], upper[2 * half + 1],
                               lower[2 * half + 1]};
#pragma unroll
      for (int j = 0; j < kOctets; ++j)
        ptx::multiply_add<kDType>(acc[i / 2][j], rows, weights[j], half);
    }
  }
#pragma unroll
  for (int i = 0; i < 2 * kOctets * kOctets; ++i) {
    const int half = i / (4 * kOctets);
    const int octet = i / 4 % kOctets;
    partials[warp][16 * half + i / 2 % 2 * 8 + row][8 * octet + 2 * quarter + i % 2] =
        acc[half][octet][i % 4];
  }
  __syncthreads();

  const int lane = threadIdx.x % 32;
  const int expert = first_expert + lane;
  if (expert >= product.weight.rows) return;
  const auto* biases = static_cast<const std::uint16_t*>(product.bias.data);
  const float bias = biases == nullptr ? 0 : widen(kDType, biases[expert * product.bias.stride]);
  for (int token = warp; token < smaller(product.x.rows - first_token, kLogitTile);
       token += kRouterWarps) {
    float sum = 0;
#pragma unroll
    for (int part = 0; part < kRouterWarps; ++part) sum += partials[part][token][lane];
    product.out.data[(first_token + token) * product.out.stride + expert] = sum + bias;
  }
}

__global__ __launch_bounds__(kRouterThreads) void choice_kernel(
    const __grid_constant__ ExpertChoice choice) {
  const int token = blockIdx.x * kRouterWarps + threadIdx.x / 32;
  ptx::wait_and_admit_next_kernel();
  if (token >= choice.tokens) return;
  choose_experts<kMaxRoutedExperts>(choice, token, threadIdx.x % 32, /*is_poisoned=*/false);
}

/// A block for each token.
__global__ __launch_bounds__(kRouterThreads) void gated_sum_kernel(
    const __grid_constant__ GatedSum sum) {
  ptx::wait_and_admit_next_kernel();
  const AnyElement element(sum.dtype);
  const std::int64_t token = blockIdx.x;
  const float share = sigmoid(sum.logits.data[token * sum.logits.stride]);
  const auto* addend =
      static_cast<const uint4*>(sum.addend.data) + token * (sum.addend.row_stride / kPieceValues);
  auto* out = static_cast<uint4*>(sum.out.data) + token * (sum.out.row_stride / kPieceValues);
  for (std::int64_t piece = threadIdx.x; piece * kPieceValues < sum.out.columns;
       piece += kRouterThreads) {
    float values[kPieceValues] = {};
    add_piece(element, values, out[piece]);
    add_piece(element, values, addend[piece], share);
    out[piece] = pack_piece(element, values);
  }
}

/// A thread for each 16 bytes of `out`. It adds in the order of Combiner, and gives the same bits.
__global__ __launch_bounds__(kRouterThreads) void weighted_sum_kernel(
    const __grid_constant__ WeightedSum sum, unsigned row_pieces) {
  constexpr int kChoices = 8;
  const AnyElement element(sum.dtype);
  const int top_k = static_cast<int>(sum.choices.ids.columns);
  const std::uint64_t number = std::uint64_t{blockIdx.x} * kRouterThreads + threadIdx.x;
  const auto token = static_cast<int>(number / row_pieces);
  const auto piece_in = [&](const ConstMatrix& matrix, int row) {
    return static_cast<const uint4*>(matrix.data) + row * (matrix.row_stride / kPieceValues) +
           number % row_pieces;
  };
  ptx::wait_and_admit_next_kernel();
  if (token >= sum.out.rows) return;
  float values[kPieceValues] = {};
#pragma unroll 1
  for (int first = 0; first < top_k; first += kChoices) {
    int rows[kChoices];
    float weights[kChoices];
    uint4 pieces[kChoices];
#pragma unroll
    for (int i = 0; i < kChoices; ++i) {
      const int choice = min(first + i, top_k - 1);
      rows[i] = sum.places[token * top_k + choice].row;
      weights[i] = sum.choices.weight(token, choice,
                                      [&](std::uint16_t bits) { return element.widen(bits); });
    }
#pragma unroll
    for (int i = 0; i < kChoices; ++i) {
      const bool counts = rows[i] >= 0 && first + i < top_k;
      if (!counts) weights[i] = 0;
      pieces[i] = ptx::load_or_zero(piece_in(sum.results, rows[i]), counts);
    }
#pragma unroll
    for (int i = 0; i < kChoices; ++i) add_piece(element, values, pieces[i], weights[i]);
  }
  __stcg(const_cast<uint4*>(piece_in(sum.out, token)), pack_piece(element, values));
}

}  // namespace

cudaError_t launch_router_step(const LogitProduct& product, const SmallLaunch& launch) {
  const dim3 blocks(ceil_div(product.x.rows, kLogitTile),
                    ceil_div(product.weight.rows, kLogitTile));
  const auto kernel = product.dtype == DType::kBFloat16 ? logit_kernel<DType::kBFloat16>
                                                        : logit_kernel<DType::kFloat16>;
  return launch(kernel, blocks, kRouterThreads, product);
}

cudaError_t launch_router_step(const ExpertChoice& choice, const SmallLaunch& launch) {
  return launch(choice_kernel, ceil_div(choice.tokens, kRouterWarps), kRouterThreads, choice);
}

cudaError_t launch_router_step(const GatedSum& sum, const SmallLaunch& launch) {
  return launch(gated_sum_kernel, sum.out.rows, kRouterThreads, sum);
}

cudaError_t launch_router_step(const WeightedSum& sum, const SmallLaunch& launch) {
  const std::int64_t pieces = ceil_div(sum.out.columns, kPieceValues);
  return launch(weighted_sum_kernel, ceil_div(sum.out.rows * pieces, kRouterThreads),
                kRouterThreads, sum, static_cast<unsigned>(pieces));
}

}  // namespace tilepipe::kernels
