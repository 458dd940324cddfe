// NumPy's .npy files.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "checkpoint/output_file.hpp"
#include "tilepipe/types.hpp"

namespace tilepipe::checkpoint {

/// An array of 16-bit values in C order.
struct Array {
  DType dtype = DType::kBFloat16;
  std::vector<std::int64_t> shape;
  std::vector<std::uint16_t> values;
};

/// Reads a float16, float32 or float64 array in any byte or memory order, from a pipe too, and
/// rounds it to `dtype`. Throws FileError, also for a value that is not finite in `dtype`.
Array read_npy(const std::filesystem::path& path, DType dtype);

/// Writes float32, since NumPy has no BF16.
void write_npy(const OutputFile& file, const Array& array);

}  // namespace tilepipe::checkpoint
