#include "program/first_use_check.hpp"

#include <fmt/format.h>

#include <cmath>
#include <cstring>
#include <map>
#include <mutex>

#include "backend/buffer.hpp"
#include "backend/cuda/allocation.hpp"
#include "backend/cuda/streams.hpp"
#include "program/first_use_calls.hpp"
#include "tilepipe/errors.hpp"

namespace tilepipe {
namespace {

constexpr double kFirstUseErrorLimit = 8e-3;

/// Runs the calls on the operands that `host` holds, and leaves their results there.
template <typename Calls>
void run_first_use(DType dtype, const Buffer& host, Execution execution,
                   const std::optional<Probe>& probe) {
  const Device device = execution.device;
  const Calls on_host(dtype, host.data());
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
  Calls(dtype, memory.data()).run_all(execution, probe);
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

template <typename Calls>
double error_of(Device device, const Options& options, const std::optional<Probe>& probe) {
  const gpu::CurrentDevice current(device.gpu);
  alignas(256) static char anywhere;  // It is never touched, but operands may not be null.
  double worst = 0;
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    const Buffer expected(Device::cpu(), Calls(dtype, &anywhere).arena.bytes_needed());
    Buffer result(Device::cpu(), expected.bytes());
    Calls(dtype, expected.data()).fill();
    result.upload(expected.data(), expected.bytes());
    run_first_use<Calls>(dtype, expected, {}, std::nullopt);
    run_first_use<Calls>(dtype, result, {.device = device, .options = options}, probe);
    const auto wanted = Calls(dtype, expected.data()).outputs();
    const auto got = Calls(dtype, result.data()).outputs();
    for (std::size_t i = 0; i < got.size(); ++i) {
      const double error = relative_distance(dtype, got[i], wanted[i]);
      if (std::isnan(error)) return error;
      worst = std::max(worst, error);
    }
  }
  return worst;
}

/// Each kernel has verdicts of its own.
template <Kernel kKernel>
void require_right_kernel(Device device, std::string_view called, std::string_view remedy) {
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
    verdict.error = first_use_error(device, {.kernel = kKernel});
  });
  if (verdict.error < kFirstUseErrorLimit) return;
  throw DeviceError(
      fmt::format("tilepipe: the {} kernel failed its check on {}, with a relative error of "
                  "{:.1e}; {}",
                  called, gpu::properties(device.gpu).name, verdict.error, remedy));
}

}  // namespace

double first_use_error(Device device, const Options& options, const std::optional<Probe>& probe) {
  return options.kernel == Kernel::kDecode ? error_of<FourBitCalls>(device, options, probe)
                                           : error_of<PortableCalls>(device, options, probe);
}

void check_first_use(const Program& program) {
  for (const ProgramStep& step : program) {
    const auto* launch = std::get_if<KernelLaunch>(&step.action);
    if (launch != nullptr && launch->backend->needs_first_use_check) {
      return require_right_kernel<Kernel::kPortable>(
          step.device, launch->backend->name,
          "all operations but moe can run with kernel='cublaslt'");
    }
    const auto* decode = std::get_if<DecodeKernelLaunch>(&step.action);
    if (decode != nullptr && !step.device.is_cpu() && decode->request->has_four_bits()) {
      return require_right_kernel<Kernel::kDecode>(
          step.device, "4-bit decode", "kernel='hopper' dequantises the weights instead");
    }
  }
}

}  // namespace tilepipe
