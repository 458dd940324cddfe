#include "checkpoint/npy.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/file_error.hpp"
#include "checkpoint/input_file.hpp"
#include "checkpoint/stored_float.hpp"
#include "core/number_format.hpp"

namespace tilepipe::checkpoint {
namespace {

struct NpyHeader {
  StoredFloat format = StoredFloat::kFloat32;
  bool big_endian = false;
  bool fortran_order = false;
  std::vector<std::int64_t> shape;
};

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr std::size_t kVersionBytes = 2;
// NumPy's own limits and padding.
constexpr std::uint64_t kLargestHeader = 10'000;
constexpr std::size_t kMostDimensions = 64;
constexpr std::size_t kAlignment = 64;

/// Reads a Python literal such as {'descr': '<f4', 'fortran_order': False, 'shape': (3, 8), }.
class LiteralParser {
 public:
  LiteralParser(const std::filesystem::path& path, std::string_view text)
      : path_(path), rest_(text) {}

  NpyHeader parse() {
    std::optional<std::string_view> descr;
    std::optional<bool> fortran_order;
    std::optional<std::vector<std::int64_t>> shape;
    require(take("{"));
    while (!take("}")) {
      const std::string_view key = take_string();
      require(take(":"));
      if (key == "descr") {
        descr = take("[") ? refuse_dtype("a structure") : take_string();
      } else if (key == "fortran_order") {
        fortran_order = take("True");
        require(*fortran_order || take("False"));
      } else {
        require(key == "shape");
        shape = take_shape();
      }
      take(",");
    }
    require(descr && fortran_order && shape);
    return {float_format(*descr), descr->starts_with('>'), *fortran_order, *shape};
  }

 private:
  void require(bool well_formed) const {
    if (!well_formed) throw FileError(path_, "has a malformed .npy header");
  }

  [[noreturn]] std::string_view refuse_dtype(std::string_view dtype) const {
    throw FileError(path_, fmt::format("its dtype is {}, and must be float16, float32 or float64; "
                                       "convert it with astype(\"float32\")",
                                       dtype));
  }

  [[nodiscard]] StoredFloat float_format(std::string_view descr) const {
    const std::string_view type = descr.substr(descr.find_first_of("<>=|") == 0 ? 1 : 0);
    if (type == "f2") return StoredFloat::kFloat16;
    if (type == "f4") return StoredFloat::kFloat32;
    if (type != "f8") refuse_dtype(fmt::format("'{}'", descr));
    return StoredFloat::kFloat64;
  }

  bool take(std::string_view token) {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  std::string_view take_string() {
    const bool single = take("'");
    require(single || take("\""));
    const std::size_t length = rest_.find(single ? '\'' : '"');
    require(length != std::string_view::npos);
    const std::string_view text = rest_.substr(0, length);
    rest_.remove_prefix(length + 1);
    return text;
  }

  std::vector<std::int64_t> take_shape() {
    std::vector<std::int64_t> shape;
    require(take("("));
    while (!take(")")) {
      std::int64_t size = -1;
      const char* end = std::from_chars(rest_.data(), rest_.data() + rest_.size(), size).ptr;
      require(size >= 0 && shape.size() < kMostDimensions);
      shape.push_back(size);
      rest_.remove_prefix(end - rest_.data());
      take("L");  // Python 2 wrote long integers so.
      require(take(",") || rest_.starts_with(')'));
    }
    return shape;
  }

  const std::filesystem::path& path_;
  std::string_view rest_;
};

std::string read_header_part(InputFile& file, std::uint64_t bytes) {
  std::string part = file.read(bytes);
  if (part.size() < bytes) throw FileError(file.path(), "is truncated inside its header");
  return part;
}

void read_magic(InputFile& file) {
  std::string start = file.read(kMagic.size());
  if (!start.empty() && kMagic.starts_with(start)) return;
  start += file.read(kPlaceholderBytes);
  refuse_placeholder(file.path(), start);
  throw FileError(file.path(), start.starts_with("PK")
                                   ? "is an archive such as .npz or .pt; save one array with "
                                     "numpy.save"
                                   : "is not a NumPy .npy file");
}

/// Leaves the file at its first value.
NpyHeader read_npy_header(InputFile& file) {
  read_magic(file);
  const int version = static_cast<unsigned char>(read_header_part(file, kVersionBytes).front());
  if (version < 1 || version > 3) {
    throw FileError(file.path(), fmt::format("has .npy version {}; 1 to 3 are known", version));
  }
  const std::uint64_t length = little_endian(read_header_part(file, version == 1 ? 2 : 4));
  if (length > kLargestHeader) {
    throw FileError(file.path(), fmt::format("has a header of {} bytes, and the limit is {}",
                                             length, kLargestHeader));
  }
  return LiteralParser(file.path(), read_header_part(file, length)).parse();
}

/// All that precedes the values of a little-endian FP32 array in C order.
std::string make_npy_header(std::span<const std::int64_t> shape) {
  constexpr std::size_t kPreambleBytes = kMagic.size() + kVersionBytes + 2;
  std::string literal = fmt::format("{{'descr': '<f4', 'fortran_order': False, 'shape': ({}{}), }}",
                                    fmt::join(shape, ", "), shape.size() == 1 ? "," : "");
  literal.append(kAlignment - 1 - (kPreambleBytes + literal.size()) % kAlignment, ' ');
  literal += '\n';
  const std::string version_and_length = {1, 0, static_cast<char>(literal.size() % 256),
                                          static_cast<char>(literal.size() / 256)};
  return std::string(kMagic) + version_and_length + literal;
}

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
