#include "program/first_use_check.hpp"

#include <fmt/format.h>

#include <array>
#include <cmath>
#include <cstring>
#include <map>
#include <mutex>
#include <random>
#include <vector>

#include "backend/buffer.hpp"
#include "backend/cuda/allocation.hpp"
#include "backend/cuda/streams.hpp"
#include "core/number_format.hpp"
#include "program/prepared_call.hpp"
#include "tilepipe/errors.hpp"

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

  /// For the host's copy. The experts get few, some and many tokens.
  void fill() const {
    // The deviation keeps every layer's values near one.
    std::normal_distribution<float> normal(0, 0.25F);
    std::minstd_rand random(1);  // NOLINT(bugprone-random-generator-seed): copies must be equal.
    auto* values = static_cast<std::uint16_t*>(const_cast<void*>(block.x.data));
    std::generate_n(values, (arena.bytes_needed() - Arena::kAlignment) / kElementBytes,
                    [&] { return from_float(block.dtype, normal(random)); });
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

  [[nodiscard]] std::array<Matrix, 4> outputs() const {
    return {block.out, experts.chain.out, groups[0].out, groups[1].out};
  }

  Arena arena;
  Chain block;
  std::int32_t* ids;
  Experts experts;
  std::vector<Chain> groups;
};

/// Runs the calls on the operands that `host` holds, and leaves their results there.
void run_first_use(DType dtype, const Buffer& host, Execution execution,
                   const std::optional<Probe>& probe) {
  const Device device = execution.device;
  const FirstUseCalls on_host(dtype, host.data());
  const std::size_t workspace_bytes = on_host.workspace_bytes(execution);
  if (device.is_cpu()) {
    const Buffer workspace(device, workspace_bytes);
    execution.workspace = {workspace.data(), workspace_bytes};
    return on_host.run_all(execution, probe);
  }
  // Freeing it would wait for every stream, and some virtual GPUs lack the pools that would not.
  static std::mutex mutex;
  static auto* const kept = new std::map<int, Buffer>;
  const std::scoped_lock lock(mutex);
  Buffer& memory = (*kept)[device.gpu];
  if (memory.bytes() < host.bytes() + workspace_bytes) {
    memory = Buffer(device, host.bytes() + workspace_bytes);
  }
  const gpu::Stream stream = gpu::make_stream(device.gpu);
  execution.stream = stream.get();
  execution.workspace = {static_cast<std::byte*>(memory.data()) + host.bytes(), workspace_bytes};
  gpu::copy_on_stream(memory.data(), host.data(), host.bytes(), stream.get());
  FirstUseCalls(dtype, memory.data()).run_all(execution, probe);
  gpu::copy_on_stream(host.data(), memory.data(), host.bytes(), stream.get());
}

/// Both are dense.
double relative_distance(DType dtype, const Matrix& result, const Matrix& expected) {
  double distance = 0;
  double size = 0;
  for (std::int64_t i = 0; i < result.rows * result.columns; ++i) {
    const double wanted = to_float(dtype, static_cast<const std::uint16_t*>(expected.data)[i]);
    distance +=
        std::pow(to_float(dtype, static_cast<const std::uint16_t*>(result.data)[i]) - wanted, 2);
    size += wanted * wanted;
  }
  return std::sqrt(distance / size);
}

void require_right_kernel(const Backend& backend, Device device) {
  struct Verdict {
    std::once_flag is_known;
    double error = 0;
  };
  static auto* const verdicts = new Verdict[gpu::count()];  // Other threads may outlive main().
  thread_local bool is_checking = false;
  if (is_checking) return;  // The check's own launches come here too.
  Verdict& verdict = verdicts[device.gpu];
  std::call_once(verdict.is_known, [&] {
    is_checking = true;
    const std::unique_ptr<bool, void (*)(bool*)> reset(&is_checking,
                                                       [](bool* flag) { *flag = false; });
    verdict.error = first_use_error(device, {.kernel = backend.kernel});
  });
  if (verdict.error < kFirstUseErrorLimit) return;
  throw DeviceError(
      fmt::format("tilepipe: the {} kernel failed its check on {}, with a relative error of "
                  "{:.1e}; all operations but moe can run with kernel='cublaslt'",
                  backend.name, gpu::properties(device.gpu).name, verdict.error));
}

}  // namespace

double first_use_error(Device device, const Options& options, const std::optional<Probe>& probe) {
  const gpu::CurrentDevice current(device.gpu);
  double worst = 0;
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    const Buffer expected(Device::cpu(), FirstUseCalls::bytes());
    Buffer result(Device::cpu(), expected.bytes());
    FirstUseCalls(dtype, expected.data()).fill();
    result.upload(expected.data(), expected.bytes());
    run_first_use(dtype, expected, {}, std::nullopt);
    run_first_use(dtype, result, {.device = device, .options = options}, probe);
    const auto wanted = FirstUseCalls(dtype, expected.data()).outputs();
    const auto got = FirstUseCalls(dtype, result.data()).outputs();
    for (std::size_t i = 0; i < got.size(); ++i) {
      const double error = relative_distance(dtype, got[i], wanted[i]);
      if (std::isnan(error)) return error;
      worst = std::max(worst, error);
    }
  }
  return worst;
}

void check_first_use(const Program& program) {
  for (const ProgramStep& step : program) {
    const auto* launch = std::get_if<KernelLaunch>(&step.action);
    if (launch != nullptr && launch->backend->needs_first_use_check)
      return require_right_kernel(*launch->backend, step.device);
  }
}

}  // namespace tilepipe
