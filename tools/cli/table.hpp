// Text in aligned columns on standard output. Columns of numbers are aligned to the right.
#pragma once

#include <algorithm>
#include <functional>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

namespace tilepipe::cli {

using Json = nlohmann::ordered_json;
using Row = std::vector<std::string>;

/// Without headings, it suits rows of a label and a value.
void print_rows(const std::vector<Row>& rows, const Row& headings = {});

/// A verb gathers its results as the records of its report, and its tables show those.
struct Column {
  /// Shows the field at a path such as "tilepipe/latency_us", or "-" if it is null or absent. A
  /// number that is not an integer is multiplied by `scale`, and has this format.
  Column(std::string title, const std::string& path, const char* format = "{:.1f}",
         double scale = 1);
  Column(std::string title, std::function<std::string(const Json&)> make_text)
      : heading(std::move(title)), text(std::move(make_text)) {}

  std::string heading;
  std::function<std::string(const Json&)> text;
};

inline constexpr const char* kRatioFormat = "{:.3f}";
inline constexpr const char* kErrorFormat = "{:.1e}";

void print_records(const Json& records, const std::vector<Column>& columns);

template <typename Value>
Json or_null(const std::optional<Value>& value) {
  return value ? Json(*value) : Json();
}

inline Json or_null(const std::string& text) {
  return text.empty() ? Json() : Json(text);
}

/// The values that the records have in a field, each once, in their order.
inline Json distinct(const Json& records, const char* key) {
  Json values = Json::array();
  for (const Json& record : records) {
    if (std::count(values.begin(), values.end(), record[key]) == 0) values.push_back(record[key]);
  }
  return values;
}

/// The fields of both objects.
inline Json merged(Json first, const Json& second) {
  first.update(second);
  return first;
}

}  // namespace tilepipe::cli
