#include "checkpoint/safetensors.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <optional>
#include <set>
#include <stdexcept>
#include <string>
#include <tuple>
#include <utility>

#include "checkpoint/file_error.hpp"
#include "checkpoint/json_file.hpp"

namespace tilepipe::checkpoint {
namespace {

using nlohmann::json;

// The official reader's limit.
constexpr std::size_t kDeepestNesting = 127;

// A file may hold tensors that tilepipe cannot use beside those that it can.
constexpr auto kBitsOfDType = std::to_array<std::pair<std::string_view, std::uint64_t>>({
    {"F4", 4},          {"F6_E2M3", 6}, {"F6_E3M2", 6}, {"BOOL", 8},    {"U8", 8},
    {"I8", 8},          {"F8_E5M2", 8}, {"F8_E4M3", 8}, {"F8_E8M0", 8}, {"F8_E4M3FNUZ", 8},
    {"F8_E5M2FNUZ", 8}, {"I16", 16},    {"U16", 16},    {"F16", 16},    {"BF16", 16},
    {"I32", 32},        {"U32", 32},    {"F32", 32},    {"C64", 64},    {"F64", 64},
    {"I64", 64},        {"U64", 64},
});

/// A broken rule, which does not yet name the file.
class Flaw : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Checks what a parsed document no longer shows: repeated keys, and nesting before it costs
/// memory.
class SyntaxCheck final : public json::json_sax_t {
 public:
  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(number_integer_t /*value*/) override { return true; }
  bool number_unsigned(number_unsigned_t /*value*/) override { return true; }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return true; }
  bool string(string_t& /*value*/) override { return true; }
  bool binary(binary_t& /*value*/) override { return true; }
  bool start_object(std::size_t /*size*/) override { return enter(); }
  bool end_object() override { return leave(); }
  bool start_array(std::size_t /*size*/) override { return enter(); }
  bool end_array() override { return leave(); }

  bool key(string_t& text) override {
    if (keys_by_level_.back().insert(text).second) return true;
    throw Flaw(fmt::format("its header has the duplicate key {}", quote(text)));
  }

  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const json::exception& error) override {
    throw Flaw("its header is not valid JSON: " + explain(error));
  }

 private:
  bool enter() {
    if (keys_by_level_.size() == kDeepestNesting) throw Flaw("its header is nested too deeply");
    keys_by_level_.emplace_back();
    return true;
  }

  bool leave() {
    keys_by_level_.pop_back();
    return true;
  }

  std::vector<std::set<std::string>> keys_by_level_;
};

json parse_object(std::string_view header) {
  // The JSON parser would skip a byte order mark, and stop at a zero byte.
  const std::size_t start = header.find_first_not_of(" \t\r\n");
  if (start == std::string_view::npos || header[start] != '{') {
    throw Flaw("its header is not a JSON object");
  }
  if (header.find('\0') != std::string_view::npos) throw Flaw("its header holds a zero byte");
  SyntaxCheck check;
  json::sax_parse(header, &check);
  return json::parse(header);
}

void check_metadata(const json& metadata) {
  const auto is_string = [](const json& value) { return value.is_string(); };
  if (metadata.is_null()) return;
  if (!metadata.is_object() || !std::all_of(metadata.begin(), metadata.end(), is_string)) {
    throw Flaw("its __metadata__ must map strings to strings");
  }
}

std::vector<std::uint64_t> parse_counts(const std::string& name, const json& entry,
                                        std::string_view key) {
  const auto is_count = [](const json& value) { return value.is_number_unsigned(); };
  const json* list = find_member(entry, key);
  if (list == nullptr || !list->is_array() || !std::all_of(list->begin(), list->end(), is_count)) {
    throw Flaw(fmt::format("the {} of tensor '{}' must be a list of unsigned integers", key, name));
  }
  return list->get<std::vector<std::uint64_t>>();
}

std::uint64_t needed_bytes(const std::string& name, const TensorInfo& tensor) {
  const auto* dtype = std::ranges::find_if(
      kBitsOfDType, [&](const auto& known) { return known.first == tensor.dtype; });
  if (dtype == kBitsOfDType.end()) {
    throw Flaw(fmt::format("tensor '{}' has the unknown dtype {}", name, quote(tensor.dtype)));
  }
  std::uint64_t bits = 1;
  bool overflowed = false;
  for (const std::uint64_t size : tensor.shape) {
    overflowed |= __builtin_mul_overflow(bits, size, &bits);
  }
  overflowed |= __builtin_mul_overflow(bits, dtype->second, &bits);
  if (overflowed) throw Flaw(fmt::format("the size of tensor '{}' overflows 64 bits", name));
  if (bits % 8 != 0) throw Flaw(fmt::format("tensor '{}' ends inside a byte", name));
  return bits / 8;
}

TensorInfo parse_tensor(const std::string& name, const json& entry) {
  const json* dtype = find_member(entry, "dtype");
  if (dtype == nullptr || !dtype->is_string()) {
    throw Flaw(fmt::format("tensor '{}' has no dtype", name));
  }
  const std::vector<std::uint64_t> offsets = parse_counts(name, entry, "data_offsets");
  if (offsets.size() != 2 || offsets[0] > offsets[1]) {
    throw Flaw(fmt::format("the data_offsets of tensor '{}' must be a begin and an end", name));
  }
  TensorInfo tensor{dtype->get<std::string>(), parse_counts(name, entry, "shape"), offsets[0],
                    offsets[1]};
  if (const std::uint64_t bytes = needed_bytes(name, tensor); bytes != tensor.end - tensor.begin) {
    throw Flaw(fmt::format("tensor '{}' spans {} bytes, but its dtype and shape need {}", name,
                           tensor.end - tensor.begin, bytes));
  }
  return tensor;
}

void check_coverage(const TensorTable& tensors, std::uint64_t data_bytes) {
  std::vector<std::tuple<std::uint64_t, std::uint64_t, std::string_view>> spans;
  for (const auto& [name, tensor] : tensors) spans.emplace_back(tensor.begin, tensor.end, name);
  std::sort(spans.begin(), spans.end());
  std::uint64_t covered = 0;
  for (const auto& [begin, end, name] : spans) {
    if (begin < covered) throw Flaw(fmt::format("tensor '{}' overlaps another", name));
    if (begin > covered) throw Flaw(fmt::format("there is a gap before tensor '{}'", name));
    covered = end;
  }
  if (covered > data_bytes) {
    throw Flaw(fmt::format("is truncated: its tensors need {} bytes, but only {} follow the header",
                           covered, data_bytes));
  }
  if (covered < data_bytes) {
    throw Flaw(fmt::format("has {} stray bytes after its last tensor", data_bytes - covered));
  }
}

/// The tensors must cover the `data_bytes` that follow the header exactly.
TensorTable parse_header(std::string_view header, std::uint64_t data_bytes) {
  const json entries = parse_object(header);
  TensorTable tensors;
  for (const auto& entry : entries.items()) {
    if (entry.key() == "__metadata__") {
      check_metadata(entry.value());
    } else {
      tensors.emplace(entry.key(), parse_tensor(entry.key(), entry.value()));
    }
  }
  check_coverage(tensors, data_bytes);
  return tensors;
}

constexpr std::uint64_t kLengthBytes = 8;
constexpr std::uint64_t kLargestJsonHeader = 100'000'000;
// A tensor is converted in pieces, so that its FP32 form is never in memory whole.
constexpr std::uint64_t kTensorPieceBytes = 1 << 16;

std::uint64_t read_header_length(InputFile& file) {
  const std::uint64_t size = file.size();
  const std::string start = file.read(kPlaceholderBytes);
  refuse_placeholder(file.path(), start);
  if (start.size() < kLengthBytes) {
    throw FileError(file.path(), fmt::format("is truncated: it has only {} bytes", start.size()));
  }
  const std::uint64_t length = little_endian(start.substr(0, kLengthBytes));
  if (length > kLargestJsonHeader) {
    throw FileError(file.path(), fmt::format("is not a safetensors file: its header would have {} "
                                             "bytes, and the limit is {}",
                                             length, kLargestJsonHeader));
  }
  if (kLengthBytes + length > size) {
    throw FileError(file.path(),
                    fmt::format("is truncated: its header needs {} bytes, but the file has {}",
                                kLengthBytes + length, size));
  }
  return length;
}

}  // namespace

SafetensorsFile::SafetensorsFile(const std::filesystem::path& path)
    : file_(path), data_start_(kLengthBytes + read_header_length(file_)) {
  file_.seek(kLengthBytes);
  const std::string header = file_.read(data_start_ - kLengthBytes);
  try {
    tensors_ = parse_header(header, file_.size() - data_start_);
  } catch (const Flaw& flaw) {
    throw FileError(path, flaw.what());
  }
}

const TensorInfo& SafetensorsFile::info(std::string_view name) const {
  const auto tensor = tensors_.find(name);
  if (tensor == tensors_.end()) throw FileError(path(), fmt::format("has no tensor '{}'", name));
  return tensor->second;
}

std::string SafetensorsFile::read_bytes(std::string_view name, std::uint64_t offset,
                                        std::uint64_t most) {
  const TensorInfo& tensor = info(name);
  const std::uint64_t wanted = std::min(most, tensor.end - tensor.begin - offset);
  file_.seek(data_start_ + tensor.begin + offset);
  std::string bytes = file_.read(wanted);
  if (bytes.size() < wanted) throw FileError(path(), "was truncated while it was being read");
  return bytes;
}

StoredFloat SafetensorsFile::require_float(std::string_view name) const {
  const TensorInfo& tensor = info(name);
  const std::optional<StoredFloat> format = stored_float(tensor.dtype);
  if (!format) {
    throw FileError(path(), fmt::format("tensor '{}' is {}; it must be BF16, F16 or F32, or a "
                                        "weight in F8_E4M3 or F8_E5M2 with a scale",
                                        name, tensor.dtype));
  }
  return *format;
}

std::vector<std::uint16_t> SafetensorsFile::read(std::string_view name, DType dtype) {
  const TensorInfo& tensor = info(name);
  const StoredFloat format = require_float(name);
  std::vector<std::uint16_t> values;
  values.reserve((tensor.end - tensor.begin) / bytes_of(format));
  for (std::uint64_t offset = 0; offset < tensor.end - tensor.begin; offset += kTensorPieceBytes) {
    const std::string piece = read_bytes(name, offset, kTensorPieceBytes);
    if (const auto flaw = append_rounded(format, piece, dtype, values)) {
      throw FileError(path(), fmt::format("tensor '{}' {}", name, *flaw));
    }
  }
  return values;
}

}  // namespace tilepipe::checkpoint
