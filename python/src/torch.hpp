// The little that the extension needs of PyTorch, reached through Python. With no torch headers,
// one build serves every torch version.
#pragma once

#include <nanobind/nanobind.h>
// All conversions, since a file that lacked one would still compile, and fail when it runs.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <string>

#include "dlpack.hpp"
#include "tilepipe/operations.hpp"

namespace tilepipe::python {

namespace nb = nanobind;

/// Objects and attribute names, looked up once. They live as long as the process.
struct Torch {
  static nb::handle find(const char* name, const char* module = "torch") {
    return nb::getattr(nb::module_::import_(module), name).release();
  }
  static nb::handle find_private(const char* name) { return find(name, "tilepipe._torch_private"); }

  nb::handle tensor_type = find("Tensor");
  nb::handle parameter_type = find("Parameter", "torch.nn");
  nb::handle out_of_memory_error = find("OutOfMemoryError", "torch.cuda");
  DescribeTensor describe = find_describer(tensor_type);
  nb::handle bfloat16 = find("bfloat16");
  nb::handle float16 = find("float16");
  nb::handle float32 = find("float32");
  nb::handle e4m3 = find("float8_e4m3fn");
  nb::handle e5m2 = find("float8_e5m2");
  nb::handle uint8 = find("uint8");
  nb::handle int32 = find("int32");
  nb::handle int64 = find("int64");
  nb::handle empty_like = find("empty_like");
  nb::handle is_grad_enabled = find("is_grad_enabled");
  nb::handle increment_version = find("increment_version", "torch.autograd.graph");
  nb::handle current_raw_stream = find_private("current_raw_stream");
  nb::handle allocate_block = find_private("allocate_block");
  nb::handle free_block = find_private("free_block");
  nb::handle current_gpu = find_private("current_gpu");

  nb::handle data_ptr = PyUnicode_InternFromString("data_ptr");
  nb::handle dtype = PyUnicode_InternFromString("dtype");
  nb::handle get_device = PyUnicode_InternFromString("get_device");
  nb::handle is_cpu = PyUnicode_InternFromString("is_cpu");
  nb::handle is_cuda = PyUnicode_InternFromString("is_cuda");
  nb::handle is_neg = PyUnicode_InternFromString("is_neg");
  nb::handle new_empty = PyUnicode_InternFromString("new_empty");
  nb::handle requires_grad = PyUnicode_InternFromString("requires_grad");
  nb::handle shape = PyUnicode_InternFromString("shape");
  nb::handle stride = PyUnicode_InternFromString("stride");
  /// The slots of a QuantizedTensor.
  nb::handle quantized_data = PyUnicode_InternFromString("_data");
  nb::handle quantized_scales = PyUnicode_InternFromString("_scales");
  nb::handle quantized_recipe = PyUnicode_InternFromString("_recipe");
  nb::handle quantized_secondary = PyUnicode_InternFromString("_secondary");

  /// For one of the three.
  [[nodiscard]] WideType wide_type_of(nb::handle type) const {
    if (type.is(float32)) return WideType::kFloat32;
    return type.is(bfloat16) ? WideType::kBFloat16 : WideType::kFloat16;
  }
  [[nodiscard]] nb::handle dtype_of(DType type) const {
    return type == DType::kBFloat16 ? bfloat16 : float16;
  }
};

/// The first call imports, which may release the GIL. So the module makes it while it loads.
inline const Torch& torch() {
  static const Torch found;
  return found;
}

inline std::string text_of(nb::handle object) {
  return nb::str(object).c_str();
}

/// A Python int as a pointer.
inline void* to_pointer(nb::handle address) {
  void* pointer = PyLong_AsVoidPtr(address.ptr());
  if (pointer == nullptr && PyErr_Occurred() != nullptr) throw nb::python_error();
  return pointer;
}

/// Nothing for all that is not plainly usable, which Python's attributes then describe.
inline std::optional<nb::dlpack::dltensor> describe_plain(nb::handle tensor) {
  const nb::handle type = tensor.type();
  if (!(type.is(torch().tensor_type) || type.is(torch().parameter_type)) ||
      torch().describe == nullptr) {
    return std::nullopt;
  }
  nb::dlpack::dltensor found;
  if (torch().describe(tensor.ptr(), &found) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  const int device = found.device.device_type;
  const bool is_usable = (device == nb::device::cuda::value || device == nb::device::cpu::value) &&
                         found.data != nullptr && found.ndim > 0 && found.strides != nullptr;
  return is_usable ? std::optional(found) : std::nullopt;
}

inline void* data_of(nb::handle tensor) {
  return to_pointer(tensor.attr(torch().data_ptr)());
}

/// With torch's current stream on the device.
inline Execution execution_on(Device device, const Options& options = {}) {
  void* stream = device.is_cpu() ? nullptr : to_pointer(torch().current_raw_stream(device.gpu));
  return {.device = device, .stream = static_cast<CUstream_st*>(stream), .options = options};
}

}  // namespace tilepipe::python
