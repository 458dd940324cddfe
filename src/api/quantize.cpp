#include "tilepipe/quantize.hpp"

#include "api/usable_gpu.hpp"
#include "core/quantization.hpp"
#include "core/quantized_weight.hpp"
#include "cpu/quantize.hpp"

#if TILEPIPE_HAS_CUDA
#include "cuda/runtime.hpp"
#include "kernels/quantize.hpp"
#endif

namespace tilepipe {
namespace {

template <typename Arguments>
void convert_on_gpu(std::string_view operation, [[maybe_unused]] const Arguments& arguments,
                    const Execution& execution) {
  usable_gpu(operation, execution.device);
#if TILEPIPE_HAS_CUDA
  const gpu::CurrentDevice current(execution.device.gpu);
  const gpu::RelaxedCapture relaxed;  // The first launch loads the kernel.
  gpu::require(kernels::launch_conversion(arguments, execution.stream), "converting FP8");
#endif
}

}  // namespace

void quantize(const QuantizeArguments& arguments, const Execution& execution) {
  QuantizeArguments call = arguments;
  call.out.scales = with_strides(call.out.scales, call.out.bytes);
  if (auto& other = call.transposed) other->scales = with_strides(other->scales, other->bytes);
  validate(call);
  if (execution.device.is_cpu()) return cpu::quantize(call);
  convert_on_gpu("quantize", call, execution);
}

void dequantize(const DequantizeArguments& arguments, const Execution& execution) {
  DequantizeArguments call = arguments;
  call.scales = with_strides(call.scales, call.bytes);
  validate(call);
  if (execution.device.is_cpu()) return cpu::dequantize(call);
  convert_on_gpu("dequantize", call, execution);
}

}  // namespace tilepipe
