// What a study found, as plain values. The command prints them and turns them into JSON, which
// keeps the headers for that away from nvcc.
#pragma once

#include <concepts>
#include <cstddef>
#include <deque>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace tilepipe::studies {

/// printf into a string.
[[gnu::format(printf, 1, 2)]] std::string text(const char* format, ...);

/// A label, or else a number. NaN stands for a figure that is not known.
struct Cell {
  // NOLINTBEGIN(google-explicit-constructor): a row is written as a list of its values.
  Cell(std::convertible_to<double> auto value) : number(static_cast<double>(value)) {}
  Cell(const char* words) : label(words) {}
  Cell(std::string words) : label(std::move(words)) {}
  // NOLINTEND(google-explicit-constructor)

  double number = 0;
  std::string label;
};

inline constexpr int kScientific = -1;

struct Column {
  /// The field in JSON, and the heading in words.
  const char* key;
  int decimals = 0;
};

struct Table {
  const char* key;
  std::string title;
  std::vector<Column> columns;
  std::vector<std::vector<Cell>> rows = {};
  /// What the figures mean.
  std::vector<std::string> meaning = {};

  void add(std::initializer_list<Cell> cells);
  [[gnu::format(printf, 2, 3)]] void say(const char* format, ...);

  /// The figure in the first row that starts with these cells.
  [[nodiscard]] double at(std::initializer_list<Cell> start, std::string_view column) const;
  [[nodiscard]] double at_row(std::size_t row, std::string_view column) const;
  [[nodiscard]] std::size_t row_of_least(std::string_view column) const;
};

struct Check {
  std::string subject;
  /// The norm of the error over that of the reference. Exact results count their wrong values.
  double error;
  double limit;

  [[nodiscard]] bool passed() const { return error <= limit; }
};

struct Findings {
  std::deque<Table> tables;
  std::vector<Check> checks;
  /// What could not be measured, and why.
  std::vector<std::string> missing;
  /// From `machine` alone.
  std::string machine_file;
};

}  // namespace tilepipe::studies
