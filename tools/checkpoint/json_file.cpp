#include "checkpoint/json_file.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>

#include "checkpoint/file_error.hpp"
#include "checkpoint/input_file.hpp"

namespace tilepipe::checkpoint {
namespace {

// The largest public indexes have about 10 MB.
constexpr std::uint64_t kLargestFile = 100'000'000;
constexpr std::size_t kLongestQuote = 200;

std::string shorten(const std::string& text) {
  return text.size() <= kLongestQuote ? text : text.substr(0, kLongestQuote) + "...";
}

std::string replace_non_finite_numbers(std::string_view text) {
  constexpr std::array<std::string_view, 3> kWords = {"NaN", "Infinity", "-Infinity"};
  std::string result;
  bool in_string = false;
  while (!text.empty()) {
    const auto starts_text = [&](std::string_view word) { return text.starts_with(word); };
    const auto* word = in_string ? kWords.end() : std::ranges::find_if(kWords, starts_text);
    if (word != kWords.end()) {
      result += "null";
      text.remove_prefix(word->size());
      continue;
    }
    if (text.front() == '"') in_string = !in_string;
    const std::string_view letter = text.substr(0, text.front() == '\\' ? 2 : 1);
    result += letter;
    text.remove_prefix(letter.size());
  }
  return result;
}

}  // namespace

nlohmann::json read_json_object(const std::filesystem::path& path) {
  InputFile file(path);
  if (file.size() > kLargestFile) {
    throw FileError(path, fmt::format("has {} bytes, over the limit of {} for a JSON file",
                                      file.size(), kLargestFile));
  }
  const std::string text = file.read(kLargestFile);
  refuse_placeholder(path, text);
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    throw FileError(path, "is encoded as UTF-16; save it as UTF-8");
  }
  nlohmann::json document;
  try {
    document = nlohmann::json::parse(replace_non_finite_numbers(text));
  } catch (const nlohmann::json::exception& error) {
    throw FileError(path, "is not valid JSON: " + explain(error));
  }
  if (!document.is_object()) {
    throw FileError(path, fmt::format("holds {}, but must hold a JSON object", quote(document)));
  }
  return document;
}

const nlohmann::json* find_member(const nlohmann::json& object, std::string_view key) {
  const auto member = object.find(std::string(key));
  return member == object.end() || member->is_null() ? nullptr : &*member;
}

std::string quote(const nlohmann::json& value) {
  // dump() recurses, so it must not see a value of unknown depth.
  return value.is_structured() ? fmt::format("an {}", value.type_name()) : shorten(value.dump());
}

std::string explain(const nlohmann::json::exception& error) {
  const std::string message = error.what();
  // The bytes that the parser quotes need not be text.
  const std::string cause = message.substr(0, message.find("; last read"));
  return shorten(cause.substr(cause.find(' ') + 1));
}

}  // namespace tilepipe::checkpoint
