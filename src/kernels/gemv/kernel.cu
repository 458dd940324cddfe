// A block takes one token tile, and a warp 32 of its expert's weight rows with a share of K.
#include "kernels/common/activation.cuh"
#include "kernels/gemv/rows.cuh"

namespace tilepipe::kernels::gemv {
namespace {

TILEPIPE_HOST_DEVICE int lane_columns(const Parameters& parameters) {
  return parameters.is_gated ? kGemvLaneRows / 2 : kGemvLaneRows;
}

/// The first of the warps that share out K gets the total, in their order.
TILEPIPE_DEVICE void add_shares(Shared& shared, int splits, Sums& sums) {
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 16; ++i) shared.partials[warp][i][lane] = sums[i / 8][i / 4 % 2][i % 4];
  __syncthreads();
  if ((warp & (splits - 1)) != 0) return;
#pragma unroll 1
  for (int other = warp + 1; other < warp + splits; ++other) {
#pragma unroll
    for (int i = 0; i < 16; ++i) sums[i / 8][i / 4 % 2][i % 4] += shared.partials[other][i][lane];
  }
}

template <DType kDType, typename Rows>
TILEPIPE_DEVICE void store(const Parameters& parameters, const RasterBand& tile, int column,
                           const Sums& sums) {
  using Element = FixedElement<kDType>;
  float values[4][kGemvLaneRows];
#pragma unroll
  for (int row = 0; row < kGemvLaneRows; ++row) {
    const std::uint16_t* biases = parameters.rows[row].bias;
    const float factor = Rows::global_scale(parameters, tile.weight, column, row);
    const float bias = biases == nullptr
                           ? 0
                           : Element::widen(biases[tile.weight * parameters.bias_expert_stride +
                                                   column * parameters.bias_stride]);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      values[i][row] = factor * sums[row / 2][i / 2][row % 2 * 2 + i % 2] + bias;
  }
  with_activation(parameters.activation, [&](auto activation) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float& first = values[i / 2][i % 2 * 2];
      float& second = values[i / 2][i % 2 * 2 + 1];
      if (parameters.clamp.is_needed) parameters.clamp.apply(first, second);
      first = activate<activation.value>(first);
      if (!parameters.is_gated) second = activate<activation.value>(second);
    }
  });
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int token = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
    if (token >= tile.rows) break;
    const float* own = values[i];
    std::uint16_t* target = static_cast<std::uint16_t*>(parameters.out.data) +
                            (tile.first_row + token) * parameters.out.row_stride + column;
    if (parameters.is_gated) {
      *reinterpret_cast<std::uint32_t*>(target) = Element::pack(own[0] * own[1], own[2] * own[3]);
    } else {
      *reinterpret_cast<uint2*>(target) = {Element::pack(own[0], own[1]),
                                           Element::pack(own[2], own[3])};
    }
  }
}

template <DType kDType, Codes kCodes>
__global__ __launch_bounds__(kThreads,
                             4) void gemv_kernel(const __grid_constant__ Parameters parameters) {
  using Rows = LaneRows<kDType, kCodes>;
  using Tokens = TokenChunks<Rows::kLanePieces>;
  __shared__ Shared shared;
  // The second layer starts only once the first has seen the sort, so it need not wait for that.
  if (parameters.gathers) ptx::wait_and_admit_next_kernel();
  const int tiles = __ldcg(parameters.routing.row_tiles);
  const int4 band = __ldcg(reinterpret_cast<const int4*>(parameters.routing.bands) + blockIdx.y);
  const RasterBand tile{band.x, band.y, band.z, band.w};
  if (blockIdx.y >= tiles) return ptx::wait_for_earlier_kernels();

  const Tokens tokens(parameters, shared, tile);
  const int splits = 1 << parameters.split_shift;
  const int warp = blockIdx.x * kGemvWarps + threadIdx.x / 32;
  const int share = warp & (splits - 1);
  const int outputs = static_cast<int>(parameters.out.columns);
  const int column =
      ((warp >> parameters.split_shift) * 8 + threadIdx.x % 32 / 4) * lane_columns(parameters);
  const Rows rows(parameters, tile.weight, min(column, outputs - lane_columns(parameters)));
  const int steps = parameters.groups.last_column / (4 * Rows::kLaneValues) + 1;
  typename Rows::Step held[2];
  rows.load(share, held[0]);
  rows.load(share + splits, held[1]);
  if (!parameters.gathers) ptx::wait_and_admit_next_kernel();

  tokens.request(0);
  Sums sums = {};
  const auto run = [&]<int kOctets>() {
#pragma unroll 1
    for (int first = 0; first < steps;) {
#pragma unroll
      for (auto& each : held) {
        if (first % Tokens::kSteps == 0) tokens.enter(first / Tokens::kSteps);
        const int step = first + share;
        if (step < steps) rows.template add<kOctets>(each, tokens.address(step), sums);
        if (step + 2 * splits < steps) rows.load(step + 2 * splits, each);
        first += splits;
      }
    }
  };
  if (tile.rows > 8) {
    run.template operator()<2>();
  } else {
    run.template operator()<1>();
  }
  if (splits > 1) add_shares(shared, splits, sums);
  if (share == 0 && column < outputs)
    store<kDType, Rows>(parameters, tile, ptx::pinned(column), sums);
}

template <DType kDType>
auto four_bit_kernel(Codes codes) {
  return codes == Codes::kInteger ? gemv_kernel<kDType, Codes::kInteger>
                                  : gemv_kernel<kDType, Codes::kE2M1>;
}

}  // namespace

cudaError_t launch(DType dtype, const Parameters& parameters, int most_tiles,
                   const SmallLaunch& launch) {
  const Codes codes = parameters.groups.codes;
  const auto kernel = are_fp8(codes)              ? gemv_kernel<DType::kBFloat16, Codes::kE4M3>
                      : dtype == DType::kBFloat16 ? four_bit_kernel<DType::kBFloat16>(codes)
                                                  : four_bit_kernel<DType::kFloat16>(codes);
  const int columns = 8 * lane_columns(parameters) * kGemvWarps >> parameters.split_shift;
  return launch(kernel, dim3(ceil_div(parameters.out.columns, columns), most_tiles), kThreads,
                parameters);
}

}  // namespace tilepipe::kernels::gemv
