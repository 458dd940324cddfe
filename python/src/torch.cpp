#include "torch.hpp"

namespace tilepipe::python {
namespace {

Torch loaded;

nb::handle keep(nb::object object) {
  return object.release();
}
nb::handle intern(const char* name) {
  return PyUnicode_InternFromString(name);
}

}  // namespace

void load_torch() {
  const nb::module_ module = nb::module_::import_("torch");
  const nb::object native = module.attr("_C");
  loaded = {
      .tensor_type = keep(module.attr("Tensor")),
      .parameter_type = keep(module.attr("nn").attr("Parameter")),
      .describe = find_describer(module.attr("Tensor")),
      .bfloat16 = keep(module.attr("bfloat16")),
      .float16 = keep(module.attr("float16")),
      .float32 = keep(module.attr("float32")),
      .e4m3 = keep(module.attr("float8_e4m3fn")),
      .e5m2 = keep(module.attr("float8_e5m2")),
      .uint8 = keep(module.attr("uint8")),
      .int32 = keep(module.attr("int32")),
      .int64 = keep(module.attr("int64")),
      .empty_like = keep(module.attr("empty_like")),
      .is_grad_enabled = keep(module.attr("is_grad_enabled")),
      .increment_version = keep(module.attr("autograd").attr("graph").attr("increment_version")),
      // torch.cuda.current_stream() builds a Stream object, which costs microseconds.
      .current_raw_stream = keep(nb::getattr(native, "_cuda_getCurrentRawStream", nb::none())),
      .allocate_block =
          keep(nb::getattr(native, "_cuda_cudaCachingAllocator_raw_alloc", nb::none())),
      .free_block = keep(nb::getattr(native, "_cuda_cudaCachingAllocator_raw_delete", nb::none())),
      .current_gpu = keep(nb::getattr(native, "_cuda_getDevice", nb::none())),
      .data_ptr = intern("data_ptr"),
      .dtype = intern("dtype"),
      .get_device = intern("get_device"),
      .is_cpu = intern("is_cpu"),
      .is_cuda = intern("is_cuda"),
      .is_neg = intern("is_neg"),
      .new_empty = intern("new_empty"),
      .requires_grad = intern("requires_grad"),
      .shape = intern("shape"),
      .stride = intern("stride"),
      .quantized_data = intern("_data"),
      .quantized_scales = intern("_scales"),
      .quantized_recipe = intern("_recipe"),
  };
}

const Torch& torch() {
  return loaded;
}

}  // namespace tilepipe::python
