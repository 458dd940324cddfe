#include "table.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstddef>
#include <utility>

namespace tilepipe::cli {
namespace {

struct Column {
  std::size_t width = 0;
  bool numeric = true;
};

bool looks_numeric(const std::string& cell) {
  return cell.empty() || cell.find_first_of("+-0123456789") == 0;
}

void print_row(const std::vector<std::string>& cells, const std::vector<Column>& columns) {
  std::string line;
  for (std::size_t index = 0; index < cells.size(); ++index) {
    const Column& column = columns[index];
    line += column.numeric ? fmt::format("{:>{}}  ", cells[index], column.width)
                           : fmt::format("{:<{}}  ", cells[index], column.width);
  }
  line.erase(line.find_last_not_of(' ') + 1);
  fmt::print("{}\n", line);
}

}  // namespace

Table::Table(std::vector<std::string> headings) : headings_(std::move(headings)) {}

void Table::add_row(std::vector<std::string> cells) {
  rows_.push_back(std::move(cells));
}

void Table::print() const {
  std::vector<Column> columns;
  for (const std::string& heading : headings_) columns.push_back({heading.size()});
  for (const auto& row : rows_) {
    columns.resize(std::max(columns.size(), row.size()));
    for (std::size_t index = 0; index < row.size(); ++index) {
      columns[index].width = std::max(columns[index].width, row[index].size());
      columns[index].numeric &= looks_numeric(row[index]);
    }
  }
  if (!headings_.empty()) print_row(headings_, columns);
  for (const auto& row : rows_) print_row(row, columns);
}

}  // namespace tilepipe::cli
