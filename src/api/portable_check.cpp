#include "api/portable_check.hpp"

#include <fmt/format.h>

#include <array>
#include <cmath>
#include <cstring>
#include <mutex>
#include <vector>

#include "api/ragged.hpp"
#include "core/arena.hpp"
#include "cpu/row_norm.hpp"
#include "cuda/gpu.hpp"
#include "cuda/memory.hpp"
#include "tilepipe/errors.hpp"
#include "tune/random_block.hpp"
#include "tune/reference.hpp"

#if TILEPIPE_HAS_CUDA
#include "cuda/runtime.hpp"
#include "cuda/streams.hpp"
#endif

namespace tilepipe {
namespace {

constexpr double kFirstUseErrorLimit = 8e-3;

/// Between them the calls take every shape of the main loop, and no size is a multiple of a tile.
/// They lie in one block of memory, so the same calls can be made of the host's copy and the GPU's.
struct FirstUseCalls {
  static constexpr int kTokens = 200;
  static constexpr int kHidden = 72;
  static constexpr int kInner = 200;
  static constexpr int kOutputs = 520;
  static constexpr int kExperts = 3;

  FirstUseCalls(DType dtype, void* memory) : arena(memory) {
    const auto matrix = [&](int rows, int columns) {
      return Matrix{arena.take(kElementBytes * rows * columns), rows, columns};
    };
    const auto vector = [&](int size) { return ConstVector{matrix(1, size).data, size}; };
    const Matrix x = matrix(kTokens, kHidden);
    const Matrix up = matrix(kInner, kHidden);
    normed = matrix(kTokens, kHidden);
    block = make_chain(MlpArguments{.dtype = dtype,
                                    .x = x,
                                    .up = up,
                                    .down = matrix(kOutputs, kInner),
                                    .activation = Activation::kSilu,
                                    .gate = matrix(kInner, kHidden),
                                    .up_bias = vector(kInner),
                                    .gate_bias = vector(kInner),
                                    .down_bias = vector(kOutputs),
                                    .residual = matrix(kTokens, kOutputs),
                                    .out = matrix(kTokens, kOutputs),
                                    .norm_weight = vector(kHidden)});

    ids = static_cast<std::int32_t*>(arena.take(sizeof(std::int32_t) * kTokens));
    experts =
        make_experts({.dtype = dtype,
                      .x = x,
                      .gate_up = {matrix(kExperts * 2 * kInner, kHidden).data, kExperts,
                                  2 * std::int64_t{kInner}, kHidden},
                      .down = {matrix(kExperts * kHidden, kInner).data, kExperts, kHidden, kInner},
                      .expert_ids = {ids, kTokens, 1},
                      .expert_weights = matrix(kTokens, 1),
                      .out = matrix(kTokens, kHidden)});

    const std::array<ConstMatrix, 2> inputs{x, matrix(9, kInner)};
    const std::array<ConstMatrix, 2> weights{up, ConstMatrix(up).transposed()};
    const std::array outs{matrix(kTokens, kInner), matrix(9, kHidden)};
    groups = make_groups({dtype, inputs, weights, outs});
  }

  static std::size_t bytes() {
    alignas(256) static char anywhere;  // It is never touched, but operands may not be null.
    return FirstUseCalls(DType::kBFloat16, &anywhere).arena.bytes_needed();
  }

  /// The experts get few, some and many tokens.
  void route() const {
    for (int token = 0; token < kTokens; ++token)
      ids[token] = token % 20 == 0 ? 0 : token % 4 == 0 ? 1 : 2;
  }

  [[nodiscard]] std::size_t workspace_bytes(const Execution& execution) const {
    return std::max({workspace_size(block, execution), workspace_size(experts, execution),
                     workspace_size(groups, execution)});
  }

  /// The block has more tickets than any GPU has SMs, so that Cluster Launch Control takes part.
  void run_all(const Execution& execution, const std::optional<Probe>& probe) const {
    const Plan plan{1, 2, {StagePlan{}, StagePlan{.tile_width = 16, .splits = 4}}};
    run(block, execution, {.plan = plan, .probe = probe});
    run(experts, execution);
    run(groups, execution);
  }

  /// For the host's copy.
  [[nodiscard]] double worst_error() const {
    Chain without_norm = block;
    cpu::normalize(block.dtype, {block.x, block.norm_weight->data, block.norm_eps, normed}, 0,
                   kTokens);
    without_norm.x = normed;
    without_norm.norm_weight = std::nullopt;
    std::vector errors{SpotCheck(Device::cpu(), without_norm).error(),
                       SpotCheck(Device::cpu(), experts, experts.choices).error()};
    for (const Chain& group : groups) errors.push_back(SpotCheck(Device::cpu(), group).error());
    double worst = 0;
    for (const double error : errors) worst = worse(worst, error);
    return worst;
  }

  /// NaN is the worst.
  static double worse(double one, double other) {
    return std::isnan(one) || one > other ? one : other;
  }

  Arena arena;
  Chain block;
  Matrix normed;
  std::int32_t* ids;
  Experts experts;
  std::vector<Chain> groups;
};

/// Runs the calls on a copy of `operands`, and brings it back.
void run_first_use_on_gpu([[maybe_unused]] DType dtype, [[maybe_unused]] const Buffer& operands,
                          [[maybe_unused]] Execution execution,
                          [[maybe_unused]] const std::optional<Probe>& probe) {
#if TILEPIPE_HAS_CUDA
  const gpu::RelaxedCapture relaxed;
  const gpu::Stream stream = gpu::make_stream(execution.device.gpu);
  execution.stream = stream.get();
  // A plain cudaFree would wait for every stream.
  const auto allocate = [&](std::size_t bytes) {
    void* memory = nullptr;
    gpu::require(cudaMallocAsync(&memory, bytes, stream.get()), "checking the portable kernel");
    return std::shared_ptr<void>(memory,
                                 [&](void* unused) { cudaFreeAsync(unused, stream.get()); });
  };
  const auto copy = [&](void* target, const void* source) {
    gpu::require(cudaMemcpyAsync(target, source, operands.bytes(), cudaMemcpyDefault, stream.get()),
                 "checking the portable kernel");
  };
  {
    const std::shared_ptr<void> memory = allocate(operands.bytes());
    const std::shared_ptr<void> workspace = allocate(execution.workspace.bytes);
    execution.workspace.data = workspace.get();
    copy(memory.get(), operands.data());
    FirstUseCalls(dtype, memory.get()).run_all(execution, probe);
    copy(operands.data(), memory.get());
  }
  gpu::synchronize(execution.device.gpu, stream.get());
#endif
}

}  // namespace

double first_use_error(Device device, const Options& options, const std::optional<Probe>& probe) {
  // It keeps every layer's values near one.
  constexpr float kScale = 0.25F;
  double worst = 0;
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    const Buffer operands(Device::cpu(), FirstUseCalls::bytes());
    fill_random(Device::cpu(), dtype, operands, kScale, 1);
    const FirstUseCalls on_host(dtype, operands.data());
    on_host.route();
    Execution execution{.device = device, .options = options};
    execution.workspace.bytes = on_host.workspace_bytes(execution);
    if (device.is_cpu()) {
      const Buffer workspace(device, execution.workspace.bytes);
      execution.workspace.data = workspace.data();
      on_host.run_all(execution, probe);
    } else {
      run_first_use_on_gpu(dtype, operands, execution, probe);
    }
    worst = FirstUseCalls::worse(worst, on_host.worst_error());
  }
  return worst;
}

void require_right_portable_kernel(int gpu) {
  struct Verdict {
    std::once_flag is_known;
    double error = 0;
  };
  static auto* const verdicts = new Verdict[gpu::count()];  // Other threads may outlive main().
  thread_local bool is_checking = false;
  if (is_checking) return;  // The check's own launches come here too.
  Verdict& verdict = verdicts[gpu];
  std::call_once(verdict.is_known, [&] {
    is_checking = true;
    const std::unique_ptr<bool, void (*)(bool*)> reset(&is_checking,
                                                       [](bool* flag) { *flag = false; });
    verdict.error = first_use_error(Device::cuda(gpu), {.kernel = Kernel::kPortable});
  });
  if (verdict.error < kFirstUseErrorLimit) return;
  throw DeviceError(
      fmt::format("tilepipe: the portable kernel failed its check on {}, with a relative error of "
                  "{:.1e}; all operations but moe can run with kernel='cublaslt'",
                  gpu::properties(gpu).name, verdict.error));
}

}  // namespace tilepipe
