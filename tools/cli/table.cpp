#include "table.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstddef>
#include <utility>

namespace tilepipe::cli {

void print_rows(const std::vector<Row>& rows, const Row& headings) {
  struct Layout {
    std::size_t width = 0;
    bool numeric = true;
  };
  std::vector<Layout> columns;
  for (const std::string& heading : headings) columns.push_back({heading.size()});
  for (const Row& row : rows) {
    columns.resize(std::max(columns.size(), row.size()));
    for (std::size_t index = 0; index < row.size(); ++index) {
      columns[index].width = std::max(columns[index].width, row[index].size());
      columns[index].numeric &= row[index].empty() || row[index].find_first_of("+-0123456789") == 0;
    }
  }
  const auto print = [&columns](const Row& row) {
    std::string line;
    for (std::size_t index = 0; index < row.size(); ++index) {
      const auto [width, numeric] = columns[index];
      line += fmt::format(fmt::runtime(numeric ? "{:>{}}  " : "{:<{}}  "), row[index], width);
    }
    fmt::print("{}\n", line.erase(line.find_last_not_of(' ') + 1));
  };
  if (!headings.empty()) print(headings);
  std::ranges::for_each(rows, print);
}

Column::Column(std::string title, const std::string& path, const char* format, double scale)
    : heading(std::move(title)) {
  text = [=, place = Json::json_pointer("/" + path)](const Json& record) -> std::string {
    const Json field = record.contains(place) ? record.at(place) : Json();
    if (field.is_number_float())
      return fmt::format(fmt::runtime(format), scale * field.get<double>());
    if (field.is_string()) return field;
    return field.is_null() ? "-" : field.dump();
  };
}

void print_records(const Json& records, const std::vector<Column>& columns) {
  Row headings(columns.size());
  std::ranges::transform(columns, headings.begin(), &Column::heading);
  std::vector<Row> rows;
  for (const Json& record : records) {
    Row& row = rows.emplace_back();
    for (const Column& column : columns) row.push_back(column.text(record));
  }
  print_rows(rows, headings);
}

}  // namespace tilepipe::cli
