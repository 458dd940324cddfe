#include "parallel/device_work.hpp"

#include <algorithm>
#include <chrono>
#include <thread>

#include "api/dispatch.hpp"
#include "core/arena.hpp"
#include "core/view.hpp"
#include "cpu/backend.hpp"
#include "cpu/exchange.hpp"
#include "cuda/gpu.hpp"

#if TILEPIPE_HAS_CUDA
#include "cuda/backend.hpp"
#include "cuda/runtime.hpp"
#include "kernels/exchange.hpp"
#endif

namespace tilepipe {
namespace {

/// Whatever the tuner may have found, so that the workspace that was set aside stays enough.
Execution on_own_kernel(Execution execution) {
  execution.options.kernel = Kernel::kHopper;
  return execution;
}

}  // namespace

void run_entry(const Entry& entry, const Execution& execution) {
  if (execution.device.is_cpu()) return cpu::enter(entry);
#if TILEPIPE_HAS_CUDA
  gpu::require(kernels::launch_entry(entry, execution.stream), "starting a parallel call");
#endif
}

void run_meeting(const Meeting& meeting, const Execution& execution) {
  if (execution.device.is_cpu()) return cpu::meet(meeting);
#if TILEPIPE_HAS_CUDA
  gpu::require(kernels::launch_meeting(meeting, execution.stream), "ordering the ranks");
#endif
}

void run_exit(const Exit& exit, const Execution& execution) {
  if (execution.device.is_cpu()) return cpu::leave(exit);
#if TILEPIPE_HAS_CUDA
  MissedDeadline* record = gpu::deadline_record(execution.device.gpu);
  gpu::require(kernels::launch_exit(exit, record, execution.stream), "ending a parallel call");
#endif
}

void run_sum(const Sum& sum, const Meeting& meeting, const Execution& execution) {
  if (execution.device.is_cpu()) {
    if (meeting.own != nullptr) cpu::meet(meeting);
    return cpu::add_up(sum);
  }
#if TILEPIPE_HAS_CUDA
  const int all_sms = gpu::properties(execution.device.gpu).sms;
  const int sms = std::min(all_sms, execution.options.max_sms.value_or(all_sms));
  gpu::require(kernels::launch_sum(sum, meeting, sms, execution.stream), "launching a sum");
#endif
}

void run_copy([[maybe_unused]] DType dtype, const Copy& copy, const Execution& execution) {
  if (execution.device.is_cpu()) return cpu::copy(copy);
#if TILEPIPE_HAS_CUDA
  if (!has_aligned_rows(copy.source) || !has_aligned_rows(copy.target)) {
    return gpu::copy(copy, execution.stream);
  }
  run_sum({dtype, Activation::kIdentity, 1, 1, {copy.source}, {copy.target}}, {}, execution);
#endif
}

void run_fill(std::span<std::uint32_t> words, std::uint32_t value, const Execution& execution) {
  if (words.empty()) return;
  if (execution.device.is_cpu()) return std::fill(words.begin(), words.end(), value);
#if TILEPIPE_HAS_CUDA
  gpu::require(kernels::launch_fill_words(words.data(), words.size(), value, execution.stream),
               "filling memory");
#endif
}

void run_sleep(int duration_ns, const Execution& execution) {
  if (execution.device.is_cpu()) {
    return std::this_thread::sleep_for(std::chrono::nanoseconds(duration_ns));
  }
#if TILEPIPE_HAS_CUDA
  gpu::require(kernels::launch_sleep(duration_ns, execution.stream), "slowing a device");
#endif
}

void run_library(const Chain& chain, [[maybe_unused]] const gpu::CublasLtChoice& choice,
                 const Execution& execution) {
  if (chain.layers().front().scales) return run(chain, on_own_kernel(execution));
  if (execution.device.is_cpu()) return run(chain, execution);
#if TILEPIPE_HAS_CUDA
  gpu::run_cublaslt(chain, execution, choice);
#endif
}

std::size_t library_workspace_size(const ChainShape& shape, Device device) {
  std::optional<WeightScales> scales;
  if (shape.precision() != Precision::k16Bit) {
    const Recipe recipe = shape.precision() == Precision::kFp8 ? Recipe::kFp8Block : Recipe::kMxfp8;
    scales = WeightScales{{.recipe = recipe, .row_stride = 0, .matrix_stride = 0}};
  }
  Arena layout;
  Chain chain{.operation = "parallel block",
              .x = layout.take_matrix(shape.tokens, shape.layers().front().inputs),
              .layer_count = shape.layer_count,
              .out = layout.take_matrix(shape.tokens, shape.layers().back().outputs)};
  for (int i = 0; i < shape.layer_count; ++i) {
    const LayerShape& layer = shape.layers()[i];
    Layer& made = chain.layers()[i];
    made = {.weight = layout.take_matrix(layer.outputs, layer.inputs),
            .activation = layer.activation,
            .scales = scales};
    if (!layer.gated) continue;
    made.gate = layout.take_matrix(layer.outputs, layer.inputs);
    made.gate_scales = scales;
  }
  if (scales) return workspace_size(chain, on_own_kernel({device}));
  if constexpr (TILEPIPE_HAS_CUDA) {
    if (!device.is_cpu()) return gpu::cublaslt_workspace_size(chain);
  }
  return workspace_size(chain, {device});
}

}  // namespace tilepipe
