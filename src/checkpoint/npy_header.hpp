// The header of a NumPy .npy file, versions 1 to 3.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/input_file.hpp"
#include "checkpoint/stored_float.hpp"

namespace tilepipe::checkpoint {

struct NpyHeader {
  StoredFloat format = StoredFloat::kFloat32;
  bool big_endian = false;
  bool fortran_order = false;
  std::vector<std::int64_t> shape;
};

/// Leaves the file at its first value. Throws FileError, also if the values are not floats.
NpyHeader read_npy_header(InputFile& file);

/// All that precedes the values of a little-endian FP32 array in C order.
std::string make_npy_header(std::span<const std::int64_t> shape);

}  // namespace tilepipe::checkpoint
