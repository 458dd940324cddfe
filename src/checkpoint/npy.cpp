#include "checkpoint/npy.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <span>
#include <string>

#include "checkpoint/file_error.hpp"
#include "checkpoint/input_file.hpp"
#include "checkpoint/npy_header.hpp"
#include "core/number_format.hpp"

namespace tilepipe::checkpoint {
namespace {

constexpr std::uint64_t kPieceBytes = 1 << 16;

std::uint64_t data_bytes(const std::filesystem::path& path, const NpyHeader& header) {
  auto bytes = static_cast<std::int64_t>(bytes_of(header.format));
  // Zeros are left out, so that callers can multiply any of the sizes.
  for (const std::int64_t size : header.shape) {
    if (__builtin_mul_overflow(bytes, std::max<std::int64_t>(size, 1), &bytes)) {
      throw FileError(path, "has a shape whose size overflows 64 bits");
    }
  }
  return std::ranges::count(header.shape, 0) > 0 ? 0 : bytes;
}

void reverse_each_value(std::string& bytes, std::size_t value_bytes) {
  for (std::size_t offset = 0; offset < bytes.size(); offset += value_bytes) {
    std::reverse(bytes.data() + offset, bytes.data() + offset + value_bytes);
  }
}

std::vector<std::uint16_t> from_fortran_order(const std::vector<std::uint16_t>& stored,
                                              const std::vector<std::int64_t>& shape) {
  std::vector<std::uint16_t> values(stored.size());
  for (std::size_t source = 0; source < stored.size(); ++source) {
    std::size_t target = 0;
    std::size_t rest = source;
    for (const std::int64_t size : shape) {
      target = target * size + rest % size;
      rest /= size;
    }
    values[target] = stored[source];
  }
  return values;
}

}  // namespace

Array read_npy(const std::filesystem::path& path, DType dtype) {
  InputFile file(path);
  const NpyHeader header = read_npy_header(file);
  const std::uint64_t bytes = data_bytes(path, header);
  Array array{dtype, header.shape, {}};
  for (std::uint64_t offset = 0; offset < bytes; offset += kPieceBytes) {
    const std::uint64_t wanted = std::min(kPieceBytes, bytes - offset);
    std::string piece = file.read(wanted);
    if (piece.size() < wanted) {
      throw FileError(path,
                      fmt::format("is truncated: its shape needs {} bytes, but only {} follow the "
                                  "header",
                                  bytes, offset + piece.size()));
    }
    if (header.big_endian) reverse_each_value(piece, bytes_of(header.format));
    if (const auto flaw = append_rounded(header.format, piece, dtype, array.values)) {
      throw FileError(path, *flaw);
    }
  }
  if (!file.read(1).empty()) {
    throw FileError(path, "has more data after its array; it must hold exactly one");
  }
  if (header.fortran_order) array.values = from_fortran_order(array.values, array.shape);
  return array;
}

void write_npy(const OutputFile& file, const Array& array) {
  const std::string header = make_npy_header(array.shape);
  std::vector<float> values(array.values.size());
  std::ranges::transform(array.values, values.begin(),
                         [&](std::uint16_t bits) { return to_float(array.dtype, bits); });
  file.write({std::as_bytes(std::span(header)), std::as_bytes(std::span(values))});
}

}  // namespace tilepipe::checkpoint
