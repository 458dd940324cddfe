#include "findings.hpp"

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <stdexcept>

namespace tilepipe::studies {
namespace {

std::string text_of(const char* format, std::va_list arguments) {
  std::va_list again;
  va_copy(again, arguments);
  std::string result(std::vsnprintf(nullptr, 0, format, again), '\0');
  va_end(again);
  std::vsnprintf(result.data(), result.size() + 1, format, arguments);
  return result;
}

}  // namespace

std::string text(const char* format, ...) {
  std::va_list arguments;
  va_start(arguments, format);
  std::string result = text_of(format, arguments);
  va_end(arguments);
  return result;
}

void Table::add(std::initializer_list<Cell> cells) {
  if (cells.size() != columns.size()) throw std::logic_error(text("a row does not fit %s", key));
  rows.emplace_back(cells);
}

void Table::say(const char* format, ...) {
  std::va_list arguments;
  va_start(arguments, format);
  meaning.push_back(text_of(format, arguments));
  va_end(arguments);
}

double Table::at(std::initializer_list<Cell> start, std::string_view column) const {
  const auto same = [](const Cell& left, const Cell& right) {
    return left.number == right.number && left.label == right.label;
  };
  std::size_t row = 0;
  while (!std::equal(start.begin(), start.end(), rows.at(row).begin(), same)) ++row;
  return at_row(row, column);
}

double Table::at_row(std::size_t row, std::string_view column) const {
  std::size_t index = 0;
  while (columns.at(index).key != column) ++index;
  return rows.at(row)[index].number;
}

std::size_t Table::row_of_least(std::string_view column) const {
  std::size_t least = 0;
  for (std::size_t row = 1; row < rows.size(); ++row) {
    if (at_row(row, column) < at_row(least, column)) least = row;
  }
  return least;
}

}  // namespace tilepipe::studies
