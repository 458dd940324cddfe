#include "checkpoint/npy_header.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <optional>
#include <string_view>

#include "checkpoint/file_error.hpp"

namespace tilepipe::checkpoint {
namespace {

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

}  // namespace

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

}  // namespace tilepipe::checkpoint
