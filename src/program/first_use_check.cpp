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
void run_first_use(DType dtype, const Buffer& host, Execution execution,
                   const std::optional<Probe>& probe) {
  const Device device = execution.device;
  const PortableCalls on_host(dtype, host.data());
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
  PortableCalls(dtype, memory.data()).run_all(execution, probe);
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

}  // namespace

double first_use_error(Device device, const Options& options, const std::optional<Probe>& probe) {
  const gpu::CurrentDevice current(device.gpu);
  alignas(256) static char anywhere;  // It is never touched, but operands may not be null.
  double worst = 0;
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    const Buffer expected(Device::cpu(), PortableCalls(dtype, &anywhere).arena.bytes_needed());
    Buffer result(Device::cpu(), expected.bytes());
    PortableCalls(dtype, expected.data()).fill();
    result.upload(expected.data(), expected.bytes());
    run_first_use(dtype, expected, {}, std::nullopt);
    run_first_use(dtype, result, {.device = device, .options = options}, probe);
    const auto wanted = PortableCalls(dtype, expected.data()).outputs();
    const auto got = PortableCalls(dtype, result.data()).outputs();
    for (std::size_t i = 0; i < got.size(); ++i) {
      const double error = relative_distance(dtype, got[i], wanted[i]);
      if (std::isnan(error)) return error;
      worst = std::max(worst, error);
    }
  }
  return worst;
}

void check_first_use(const Program& program) {
  const auto step = std::ranges::find_if(program, [](const ProgramStep& each) {
    const auto* launch = std::get_if<KernelLaunch>(&each.action);
    return launch != nullptr && launch->backend->needs_first_use_check;
  });
  if (step == program.end()) return;
  const Device device = step->device;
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
    verdict.error = first_use_error(device, {.kernel = Kernel::kPortable});
  });
  if (verdict.error < kFirstUseErrorLimit) return;
  throw DeviceError(
      fmt::format("tilepipe: the portable kernel failed its check on {}, with a relative error of "
                  "{:.1e}; all operations but moe can run with kernel='cublaslt'",
                  gpu::properties(device.gpu).name, verdict.error));
}

}  // namespace tilepipe
