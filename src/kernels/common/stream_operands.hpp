// An AddNorm as kernels take it, in a third of the bytes.
#pragma once

#include <cstdint>

#include "core/passes.hpp"

namespace tilepipe::kernels {

template <typename Element>
struct Rows {
  Element* data;  ///< Null for none.
  std::int64_t stride;

  [[nodiscard]] TILEPIPE_HOST_DEVICE Element* row(int token) const {
    return data == nullptr ? nullptr : data + token * stride;
  }
};

struct NormOperands {
  const std::uint16_t* weight;  ///< Null for none.
  float eps;
  float offset;
};

struct StreamOperands {
  Rows<const std::uint16_t> input;
  Rows<const std::uint16_t> residual;
  Rows<std::uint16_t> out;
  Rows<std::uint16_t> normed;
  NormOperands branch_norm;
  NormOperands norm;
  int columns;  ///< Of the input.
};

inline StreamOperands describe_stream(const AddNorm& stream) {
  const auto read = [](const ConstMatrix& view) {
    return Rows<const std::uint16_t>{static_cast<const std::uint16_t*>(view.data), view.row_stride};
  };
  const auto written = [](const Matrix& view) {
    return Rows<std::uint16_t>{static_cast<std::uint16_t*>(view.data), view.row_stride};
  };
  const auto norm = [](const Norm& each) {
    return NormOperands{static_cast<const std::uint16_t*>(each.weight.data), each.eps, each.offset};
  };
  return {read(stream.input),
          read(stream.residual),
          written(stream.out),
          written(stream.normed),
          norm(stream.branch_norm),
          norm(stream.norm),
          static_cast<int>(stream.input.columns)};
}

}  // namespace tilepipe::kernels
