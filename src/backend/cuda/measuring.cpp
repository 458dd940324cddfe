#include "backend/cuda/measuring.hpp"

#include "backend/buffer.hpp"
#include "backend/cuda/runtime.hpp"
#include "kernels/measuring.hpp"
#include "kernels/quantize.hpp"

namespace tilepipe::gpu {
namespace {

/// Uploads `input`, lets `launch` turn it into `count` floats, and downloads those.
template <class Input, class Launch>
std::vector<float> compute(Device device, std::span<const Input> input, std::size_t count,
                           Launch launch) {
  std::vector<float> result(count);
  if (result.empty()) return result;
  const CurrentDevice current(device.gpu);
  Buffer uploaded(device, input.size_bytes());
  const Buffer computed(device, count * sizeof(float));
  uploaded.upload(input.data(), input.size_bytes());
  require(launch(static_cast<const Input*>(uploaded.data()), static_cast<float*>(computed.data())),
          "launching the reference");
  computed.download(result.data(), count * sizeof(float));
  return result;
}

}  // namespace

void fill_random(Device device, DType dtype, void* values, std::int64_t count, float scale,
                 std::uint32_t seed) {
  const CurrentDevice current(device.gpu);
  require(kernels::launch_fill_random(dtype, values, count, scale, seed), "making random data");
  require(cudaDeviceSynchronize(), "making random data");
}

void quantize_and_wait(Device device, const QuantizeArguments& arguments) {
  const CurrentDevice current(device.gpu);
  require(kernels::launch_conversion(arguments, nullptr), "quantising random data");
  require(cudaDeviceSynchronize(), "quantising random data");
}

std::vector<float> gather_rows(Device device, DType dtype, const ConstMatrix& matrix,
                               std::span<const std::int64_t> rows) {
  return compute(
      device, rows, rows.size() * matrix.columns, [&](const std::int64_t* gpu_rows, float* result) {
        return kernels::launch_gather_rows(dtype, matrix, gpu_rows, std::ssize(rows), result);
      });
}

std::vector<float> reference_product(Device device, DType dtype, std::span<const float> input,
                                     const ConstMatrix& weight,
                                     const std::optional<WeightScales>& scales) {
  const std::int64_t row_count = std::ssize(input) / inputs_of(weight, scales);
  return compute(
      device, input, row_count * weight.rows, [&](const float* gpu_input, float* result) {
        return kernels::launch_reference_product(dtype, gpu_input, row_count, weight,
                                                 scales.value_or(WeightScales{}), result);
      });
}

}  // namespace tilepipe::gpu
