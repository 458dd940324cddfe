#pragma once

#include <string>
#include <vector>

namespace tilepipe::cli {

/// Text in aligned columns. Columns of numbers are aligned to the right.
class Table {
 public:
  /// A table without headings suits rows of a label and a value.
  explicit Table(std::vector<std::string> headings = {});

  void add_row(std::vector<std::string> cells);
  /// Writes to standard output.
  void print() const;

 private:
  std::vector<std::string> headings_;
  std::vector<std::vector<std::string>> rows_;
};

}  // namespace tilepipe::cli
