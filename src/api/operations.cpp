// The public operations: each validates its arguments, and hands them on.
#include "tilepipe/operations.hpp"

#include "backend/processor.hpp"
#include "core/quantization.hpp"
#include "program/prepared_call.hpp"
#include "runtime/executor.hpp"

namespace tilepipe {

std::size_t workspace_size(const MlpArguments& arguments, const Execution& execution) {
  const auto work = make_chain(arguments);
  return workspace_size(work, execution);
}

void mlp(const MlpArguments& arguments, const Execution& execution) {
  const auto work = make_chain(arguments);
  run(work, execution);
}

std::size_t workspace_size(const ChainArguments& arguments, const Execution& execution) {
  const auto work = make_chain(arguments);
  return workspace_size(work, execution);
}

void chain(const ChainArguments& arguments, const Execution& execution) {
  const auto work = make_chain(arguments);
  run(work, execution);
}

std::size_t workspace_size(const LayerArguments& arguments, const Execution& execution) {
  const auto work = make_layer(arguments);
  return workspace_size(work, execution);
}

void layer(const LayerArguments& arguments, const Execution& execution) {
  const auto work = make_layer(arguments);
  run(work, execution);
}

std::size_t workspace_size(const MoeArguments& arguments, const Execution& execution) {
  const auto work = make_experts(arguments);
  return workspace_size(work, execution);
}

void moe(const MoeArguments& arguments, const Execution& execution) {
  const auto work = make_experts(arguments);
  run(work, execution);
}

std::size_t workspace_size(const GroupedGemmArguments& arguments, const Execution& execution) {
  const auto work = make_groups(arguments);
  return workspace_size(work, execution);
}

void grouped_gemm(const GroupedGemmArguments& arguments, const Execution& execution) {
  const auto work = make_groups(arguments);
  run(work, execution);
}

void quantize(const QuantizeArguments& arguments, const Execution& execution) {
  QuantizeArguments call = arguments;
  call.out.scales = with_strides(call.out.scales, call.out.bytes);
  if (auto& other = call.transposed) other->scales = with_strides(other->scales, other->bytes);
  validate(call);
  execute("quantize", call, execution);
}

void dequantize(const DequantizeArguments& arguments, const Execution& execution) {
  DequantizeArguments call = arguments;
  call.scales = with_strides(call.scales, call.bytes);
  validate(call);
  execute("dequantize", call, execution);
}

std::vector<Partition> partitions(int count, int gpu) {
  if (count < 1) refuse("partitions", "count is {}, but must be at least 1", count);
  return gpu::split(count, gpu);
}

Device default_device() {
  return gpu::count() > 0 && !why_too_old(gpu::properties(0)) ? Device::cuda(0) : Device::cpu();
}

}  // namespace tilepipe
