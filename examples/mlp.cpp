// Runs one MLP block, on the GPU if there is one and on the CPU otherwise.
#include <bit>
#include <cstdint>
#include <iostream>
#include <list>
#include <span>
#include <tilepipe/tilepipe.hpp>
#include <vector>

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

namespace {

using Values = std::vector<std::uint16_t>;

/// Copies the values to the device. The memory lasts until the program ends.
void* upload([[maybe_unused]] tilepipe::Device device, Values values) {
#ifdef WITH_CUDA
  if (!device.is_cpu()) {
    void* data = nullptr;
    const std::size_t bytes = std::span(values).size_bytes();
    if (cudaMalloc(&data, bytes) != cudaSuccess) throw std::bad_alloc();
    cudaMemcpy(data, values.data(), bytes, cudaMemcpyHostToDevice);
    return data;
  }
#endif
  static std::list<Values> host_memory;
  return host_memory.emplace_back(std::move(values)).data();
}

std::uint16_t first_value([[maybe_unused]] tilepipe::Device device, const void* data) {
#ifdef WITH_CUDA
  if (!device.is_cpu()) {
    std::uint16_t value = 0;
    cudaMemcpy(&value, data, sizeof(value), cudaMemcpyDeviceToHost);
    return value;
  }
#endif
  return *static_cast<const std::uint16_t*>(data);
}

// BF16 is the upper half of a float.
std::uint16_t to_bf16(float value) {
  return std::bit_cast<std::uint32_t>(value) >> 16;
}
float from_bf16(std::uint16_t bits) {
  return std::bit_cast<float>(std::uint32_t{bits} << 16);
}

tilepipe::Matrix filled(tilepipe::Device device, int rows, int columns, float value) {
  return {upload(device, Values(rows * columns, to_bf16(value))), rows, columns};
}

}  // namespace

int main() try {
  constexpr int kTokens = 64;
  constexpr int kHidden = 256;
  constexpr int kIntermediate = 1024;

  tilepipe::Execution execution;
#ifdef WITH_CUDA
  execution.device = tilepipe::default_device();
#endif
  const tilepipe::Device device = execution.device;

  // Each layer averages its inputs and the activation squares them, so x = 3 gives 9.
  const tilepipe::MlpArguments arguments{
      .dtype = tilepipe::DType::kBFloat16,
      .x = filled(device, kTokens, kHidden, 3),
      .up = filled(device, kIntermediate, kHidden, 1.0F / kHidden),
      .down = filled(device, kHidden, kIntermediate, 1.0F / kIntermediate),
      .activation = tilepipe::Activation::kRelu2,
      .out = filled(device, kTokens, kHidden, 0),
  };
  const std::size_t bytes = tilepipe::workspace_size(arguments, execution);
  execution.workspace = {upload(device, Values((bytes + 1) / 2)), bytes};

  tilepipe::mlp(arguments, execution);
  tilepipe::check();  // Waits for the GPU.

  const float result = from_bf16(first_value(device, arguments.out.data));
  std::cout << "out[0][0] is " << result << ", on the " << (device.is_cpu() ? "CPU" : "GPU")
            << '\n';
  return result == 9 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
