#include "backend/cuda/cublaslt_route.hpp"

#include <algorithm>
#include <cstdint>
#include <limits>

#include "backend/cuda/cublaslt_gemm.hpp"
#include "backend/cuda/runtime.hpp"
#include "backend/cuda/small_launch.hpp"
#include "core/arena.hpp"
#include "core/slice.hpp"
#include "kernels/pointwise.hpp"

namespace tilepipe::gpu {
namespace {

constexpr std::int64_t kAlignedElements = 16 / kElementBytes;

/// Where a gated layer's second product starts within a row of its sums.
std::int64_t second_half(const Layer& layer) {
  return round_up(layer.weight.rows, kAlignedElements);
}

std::int64_t sum_columns(const Layer& layer) {
  return layer.weight.rows + (layer.gate ? second_half(layer) : 0);
}

/// Long inputs run in batches, so that no cuBLASLt kernel needs an offset past 32 bits.
std::int64_t tokens_within_32_bits(std::int64_t row_stride) {
  constexpr std::int64_t kWholeTiles = 256;
  const std::int64_t tokens = std::numeric_limits<std::int32_t>::max() / row_stride;
  return tokens > kWholeTiles ? tokens / kWholeTiles * kWholeTiles
                              : std::max<std::int64_t>(tokens, 1);
}

struct Scratch {
  void* gemm_workspace;
  std::int64_t tokens;
  /// For each layer but a last one that is only a product. A hidden layer's activations end up in
  /// the first columns.
  std::array<Matrix, kMaxLayers> sums;
};

Scratch take_scratch(const Chain& chain, Arena& arena) {
  Scratch scratch{arena.take(kGemmWorkspaceBytes), chain.x.rows, {}};
  const Layer& last = chain.layers().back();
  const bool ends_plainly = !last.gate && last.activation == Activation::kIdentity;
  const auto layers = chain.layers().first(chain.layer_count - (ends_plainly ? 1 : 0));
  for (const Layer& layer : layers) {
    const std::int64_t stride = Arena().take_matrix(1, sum_columns(layer)).row_stride;
    scratch.tokens = std::min(scratch.tokens, tokens_within_32_bits(stride));
  }
  for (std::size_t i = 0; i < layers.size(); ++i) {
    scratch.sums[i] = arena.take_matrix(scratch.tokens, sum_columns(layers[i]));
  }
  return scratch;
}

/// Launches one layer's kernels.
struct LayerRun {
  DType dtype;
  const Layer& layer;
  const Execution& execution;
  int candidate;
  void* gemm_workspace;

  /// One product if the halves lie together and two if not, then one pass over both.
  void gated(const ConstMatrix& x, const Matrix& sums, const Matrix& out) const {
    const Matrix left = columns_of(sums, 0, layer.weight.rows);
    const Matrix right = columns_of(sums, second_half(layer), layer.weight.rows);
    const std::optional<ConstMatrix> gate_last = merge_rows(layer.weight, *layer.gate);
    const std::optional<ConstMatrix> both =
        gate_last ? gate_last : merge_rows(*layer.gate, layer.weight);
    const Matrix& gate = gate_last ? right : left;
    const Matrix& value = gate_last ? left : right;
    // With an odd width, one product would leave the second half misaligned.
    if (both && both->rows == sums.columns) {
      multiply({.dtype = dtype, .x = x, .weight = *both, .out = sums});
    } else {
      multiply({.dtype = dtype, .x = x, .weight = *layer.gate, .out = gate});
      multiply({.dtype = dtype, .x = x, .weight = layer.weight, .out = value});
    }
    pointwise({.value = value,
               .gate = gate,
               .bias = layer.bias.value_or(ConstVector{}),
               .gate_bias = layer.gate_bias.value_or(ConstVector{}),
               .out = out,
               .clamp = {layer.clamp}});
  }

  /// One product, and a pass over its result only for what cuBLASLt's epilogue cannot do.
  void plain(const ConstMatrix& x, const std::optional<ConstMatrix>& residual, const Matrix& sums,
             const Matrix& out) const {
    Gemm bare{.dtype = dtype, .x = x, .weight = layer.weight, .residual = residual, .out = out};
    if (const std::optional<Gemm> fused = with_epilogue(bare)) return multiply(*fused);
    bare.out = sums;
    multiply(bare);
    pointwise({.value = sums, .bias = layer.bias.value_or(ConstVector{}), .out = out});
  }

  /// The epilogue's ReLU is left out: it does not promise to keep NaN.
  [[nodiscard]] std::optional<Gemm> with_epilogue(Gemm gemm) const {
    gemm.gelu_tanh = layer.activation == Activation::kGeluTanh;
    if (!gemm.gelu_tanh && layer.activation != Activation::kIdentity) return std::nullopt;
    if (layer.bias) {
      const ConstVector& bias = *layer.bias;
      if (!has_aligned_rows({bias.data, 1, bias.size, bias.size, bias.stride})) return std::nullopt;
      gemm.bias = bias.data;
    }
    return is_supported(gemm, execution) ? std::optional(gemm) : std::nullopt;
  }

  void multiply(const Gemm& gemm) const { run_gemm(gemm, execution, candidate, gemm_workspace); }

  void pointwise(const Pointwise& operands) const {
    require(kernels::launch_pointwise(dtype, layer.activation, operands, small_launch(execution)),
            "launching the activation");
  }
};

}  // namespace

std::size_t cublaslt_workspace_size(const Chain& chain) {
  Arena arena;
  take_scratch(chain, arena);
  return arena.bytes_needed();
}

void run_cublaslt(const Chain& chain, const Execution& execution, const CublasLtChoice& choice) {
  const RelaxedCapture relaxed;  // The first call loads modules and creates a handle.
  Arena arena(execution.workspace.data);
  const Scratch scratch = take_scratch(chain, arena);
  const std::int64_t longest_stride = std::max(
      {chain.x.row_stride, chain.out.row_stride, chain.residual.value_or(chain.x).row_stride});
  const std::int64_t batch = std::min(scratch.tokens, tokens_within_32_bits(longest_stride));

  for (std::int64_t first = 0; first < chain.x.rows; first += batch) {
    const std::int64_t tokens = std::min(batch, chain.x.rows - first);
    ConstMatrix input = rows_of(chain.x, first, tokens);
    for (int i = 0; i < chain.layer_count; ++i) {
      const Layer& layer = chain.layers()[i];
      const LayerRun run{chain.dtype, layer, execution, choice[i], scratch.gemm_workspace};
      const bool is_last = i + 1 == chain.layer_count;
      // The output may lie on another GPU, so a pass reads the sums from here where it can.
      const Matrix sums = scratch.sums[i].rows > 0 ? rows_of(scratch.sums[i], 0, tokens)
                                                   : rows_of(chain.out, first, tokens);
      const Matrix out =
          is_last ? rows_of(chain.out, first, tokens) : columns_of(sums, 0, layer.weight.rows);
      std::optional<ConstMatrix> residual;
      if (is_last && chain.residual) residual = rows_of(*chain.residual, first, tokens);
      layer.gate ? run.gated(input, sums, out) : run.plain(input, residual, sums, out);
      input = out;
    }
  }
}

}  // namespace tilepipe::gpu
