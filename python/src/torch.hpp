// The little that the extension needs of PyTorch, reached through Python. With no torch headers,
// one build serves every torch version.
#pragma once

#include <nanobind/nanobind.h>

#include "dlpack.hpp"

namespace tilepipe::python {

namespace nb = nanobind;

/// Objects and attribute names, looked up once. They live as long as the process.
struct Torch {
  nb::handle tensor_type;
  nb::handle parameter_type;
  DescribeTensor describe;
  nb::handle bfloat16;
  nb::handle float16;
  nb::handle float32;
  nb::handle e4m3;
  nb::handle e5m2;
  nb::handle uint8;
  nb::handle int32;
  nb::handle int64;
  nb::handle empty_like;
  nb::handle is_grad_enabled;
  nb::handle increment_version;
  /// Maps a device ordinal to its current cudaStream_t. None if torch was built without CUDA.
  nb::handle current_raw_stream;
  /// The CUDA caching allocator, by size and stream. None likewise.
  nb::handle allocate_block;
  nb::handle free_block;
  nb::handle current_gpu;

  nb::handle data_ptr;
  nb::handle dtype;
  nb::handle get_device;
  nb::handle is_cpu;
  nb::handle is_cuda;
  nb::handle is_neg;
  nb::handle new_empty;
  nb::handle requires_grad;
  nb::handle shape;
  nb::handle stride;
  /// The slots of a QuantizedTensor.
  nb::handle quantized_data;
  nb::handle quantized_scales;
  nb::handle quantized_recipe;
};

/// Imports torch. Call it once, before torch().
void load_torch();
const Torch& torch();

}  // namespace tilepipe::python
