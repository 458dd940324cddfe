#pragma once

#include <chrono>
#include <cstddef>
#include <string_view>

namespace tilepipe::cli {

/// Says on standard error what long work is doing. A terminal shows one line that is rewritten and
/// erased at the end. A log gets one line for each step, once the work has taken a second.
class Progress {
 public:
  explicit Progress(std::size_t steps);
  ~Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  /// Call it as each step starts.
  void step(std::string_view what);
  /// Erases the line, so that other text can be printed.
  void clear() const;

 private:
  std::size_t steps_;
  std::size_t started_ = 0;
  bool terminal_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace tilepipe::cli
