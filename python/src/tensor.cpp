#include "tensor.hpp"

#include <fmt/format.h>

#include "backend/gpus.hpp"

namespace tilepipe::python {
namespace {

bool is_true(nb::handle object, nb::handle attribute) {
  return nb::getattr(object, attribute).ptr() == Py_True;
}

std::int64_t integer_at(nb::handle tuple, int index) {
  return nb::cast<std::int64_t>(nb::handle(PyTuple_GetItem(tuple.ptr(), index)));
}

/// torch may have a GPU where tilepipe has none: it was built apart, and for another CUDA version.
Device usable_gpu(const Argument& argument, int ordinal) {
  if (gpu::count() == 0) {
    throw DeviceError(fmt::format("tilepipe.{}: {} is on cuda:{}, but {}", argument.operation,
                                  argument.label(), ordinal, gpu::why_unavailable()));
  }
  return Device::cuda(ordinal);
}

const Argument& require_tensor(const Argument& argument) {
  if (!argument.is_instance(torch().tensor_type)) argument.refuse_class("a torch.Tensor");
  return argument;
}

DType read_dtype(const Argument& argument) {
  const nb::object dtype = nb::getattr(argument.object, torch().dtype);
  if (dtype.is(torch().bfloat16)) return DType::kBFloat16;
  if (dtype.is(torch().float16)) return DType::kFloat16;
  const std::string given = text_of(dtype);
  argument.refuse_type(fmt::format("is {}, but must be torch.bfloat16 or torch.float16{}", given,
                                   given.starts_with("torch.float8")
                                       ? "; an FP8 weight needs its scales, as in "
                                         "tilepipe.QuantizedTensor(data, scales, recipe)"
                                       : ""));
}

std::optional<DType> dtype_of(nb::dlpack::dtype type) {
  using Code = nb::dlpack::dtype_code;
  if (type.bits != 16 || type.lanes != 1) return std::nullopt;
  if (type.code == static_cast<std::uint8_t>(Code::Bfloat)) return DType::kBFloat16;
  if (type.code == static_cast<std::uint8_t>(Code::Float)) return DType::kFloat16;
  return std::nullopt;
}

}  // namespace

Tensor::Tensor(const Argument& argument) : argument_(require_tensor(argument)) {
  const auto described = describe_plain(object());
  const std::optional<DType> known = described ? dtype_of(described->dtype) : std::nullopt;
  dtype_ = known ? *known : read_dtype(argument);
  read_view(described);
}

Tensor::Tensor(const Argument& argument, AnyDType /*unused*/)
    : argument_(require_tensor(argument)) {
  read_view(describe_plain(object()));
}

void Tensor::read_view(const std::optional<nb::dlpack::dltensor>& described) {
  if (described) {
    if (described->device.device_type == nb::device::cuda::value)
      device_ = usable_gpu(argument_, described->device.device_id);
    data_ = static_cast<char*>(described->data) + described->byte_offset;
    rank_ = described->ndim;
    size_values_ = described->shape;
    stride_values_ = described->strides;
  } else {
    read_device();
    read_storage();
  }
  // The imaginary part of a conjugate is negated by a flag alone. It has no dense rows, which
  // spares most calls the question.
  const bool has_dense_rows = rank_ > 0 && size(rank_ - 1) > 1 && stride(rank_ - 1) == 1;
  if (!has_dense_rows && object().attr(torch().is_neg)().ptr() == Py_True) {
    argument_.refuse_value("is a negated view, but must hold its values; pass its resolve_neg()");
  }
}

nb::list Tensor::shape_list() const {
  nb::list sizes;
  for (int dimension = 0; dimension < rank_; ++dimension) sizes.append(size(dimension));
  return sizes;
}

void Tensor::read_device() {
  if (is_true(object(), torch().is_cuda)) {
    device_ = usable_gpu(argument_, nb::cast<int>(object().attr(torch().get_device)()));
  } else if (!is_true(object(), torch().is_cpu)) {
    argument_.refuse_value(fmt::format("is on {}, but must be on the CPU or a CUDA device",
                                       text_of(object().attr("device"))));
  }
}

void Tensor::read_storage() {
  try {
    shape_ = nb::getattr(object(), torch().shape);
    strides_ = object().attr(torch().stride)();
    data_ = data_of(object());
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_RuntimeError)) throw;
    const std::string layout = text_of(object().attr("layout"));
    argument_.refuse_type(fmt::format(
        "{}, but must be a dense tensor with storage",
        layout == "torch.strided" ? "is nested, uninitialised or inside a torch.func transform"
                                  : "has the layout " + layout));
  }
  rank_ = static_cast<int>(PyTuple_Size(shape_.ptr()));
  // Wrappers such as DTensor report a null pointer.
  if (data_ == nullptr && nb::cast<std::int64_t>(object().attr("numel")()) != 0) {
    argument_.refuse_type(fmt::format("is a {} with no storage, but must be a dense tensor",
                                      text_of(object().type().attr("__name__"))));
  }
}

bool Tensor::requires_grad() const {
  return is_true(object(), torch().requires_grad);
}

std::int64_t Tensor::size(int dimension) const {
  return size_values_ != nullptr ? size_values_[dimension] : integer_at(shape_, dimension);
}
std::int64_t Tensor::stride(int dimension) const {
  return stride_values_ != nullptr ? stride_values_[dimension] : integer_at(strides_, dimension);
}

void Tensor::refuse_shape(std::string_view rule) const {
  argument_.refuse_value(fmt::format("has the shape {}, but {}", text_of(shape_list()), rule));
}

void Tensor::require_like(const Tensor& other) const {
  if (dtype_ != other.dtype_) {
    argument_.refuse_type(fmt::format("is {} and {} is {}, but all tensors must have one dtype",
                                      text_of(torch_dtype()), other.argument_.label(),
                                      text_of(other.torch_dtype())));
  }
  require_device_of(other);
}

void Tensor::require_device_of(const Tensor& other) const {
  if (device_ != other.device_) {
    argument_.refuse_value(fmt::format("is on {} and {} is on {}, but all must be on one device",
                                       text_of(object().attr("device")), other.argument_.label(),
                                       text_of(other.object().attr("device"))));
  }
}

void Tensor::require_for_block(DType dtype, Device device) const {
  if (dtype_ != dtype) {
    argument_.refuse_type(fmt::format("is {}, but must be {}, like the block's weights",
                                      text_of(torch_dtype()), text_of(torch().dtype_of(dtype))));
  }
  if (device_ != device) {
    argument_.refuse_value(fmt::format(
        "is on {}, but must be on {}, the block's device", text_of(object().attr("device")),
        device.is_cpu() ? "cpu" : fmt::format("cuda:{}", device.gpu)));
  }
}

void Tensor::require_leading_shape_of(const Tensor& x) const {
  bool equal = rank_ == x.rank_;
  for (int dimension = 0; equal && dimension < rank_ - 1; ++dimension) {
    equal = size(dimension) == x.size(dimension);
  }
  if (!equal) {
    refuse_shape(fmt::format("all dimensions but the last must equal those of {}, which is {}",
                             x.argument_.label(), text_of(x.shape_list())));
  }
}

void Tensor::require_unexpanded() const {
  for (int dimension = 0; dimension < rank_; ++dimension) {
    if (size(dimension) > 1 && stride(dimension) == 0) {
      argument_.refuse_value(fmt::format("has the strides {}, but its elements must not overlap",
                                         text_of(nb::list(object().attr("stride")()))));
    }
  }
}

Matrices Tensor::matrices() const {
  if (rank_ != 3) refuse_shape("experts' weights must have three dimensions, [experts, out, in]");
  return {data_, size(0), size(1), size(2), stride(0), stride(1), stride(2)};
}

Matrices Tensor::stack() const {
  if (rank_ == 3) return matrices();
  const Matrix one = matrix();
  return {one.data, 1, one.rows, one.columns, 0, one.row_stride, one.column_stride};
}

Matrix Tensor::matrix(std::string_view rule) const {
  if (rank_ != 2) refuse_shape(rule);
  return {data_, size(0), size(1), stride(0), stride(1)};
}

ConstVector Tensor::vector() const {
  if (rank_ != 1) refuse_shape("it must have one dimension");
  return {data_, size(0), stride(0)};
}

std::optional<Matrix> Tensor::token_rows() const {
  if (rank_ == 0) refuse_shape("must be [..., hidden]");
  Matrix view{.data = data_, .rows = 1, .columns = size(rank_ - 1)};
  view.column_stride = stride(rank_ - 1);
  bool evenly_spaced = true;
  for (int dimension = rank_ - 2; dimension >= 0; --dimension) {
    const std::int64_t count = size(dimension);
    if (count == 1) continue;  // Its stride is arbitrary.
    if (view.rows == 1) {
      view.row_stride = stride(dimension);
    } else if (stride(dimension) != view.rows * view.row_stride) {
      evenly_spaced = false;
    }
    view.rows *= count;
  }
  if (!evenly_spaced && view.rows != 0 && view.columns != 0) return std::nullopt;
  return view;
}

nb::object Tensor::shape_with_width(std::int64_t width) const {
  nb::list shape = shape_list();
  shape[rank_ - 1] = width;
  return shape;
}

}  // namespace tilepipe::python
