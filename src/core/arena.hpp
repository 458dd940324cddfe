#pragma once

#include <cstddef>
#include <cstdint>

#include "core/arithmetic.hpp"
#include "core/chain.hpp"

namespace tilepipe {

/// Hands out aligned pieces of a workspace. Without one it only counts, so that the size query and
/// the call share their code.
class Arena {
 public:
  static constexpr std::size_t kAlignment = 256;

  explicit Arena(void* base = nullptr)
      : start_(round_up(reinterpret_cast<std::uintptr_t>(base), kAlignment)) {}

  void* take(std::size_t bytes) {
    const std::uintptr_t address = start_ + used_;
    used_ += round_up(bytes, kAlignment);
    return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
  }

  /// Every row starts on a 128-byte line.
  Matrix take_matrix(std::int64_t rows, std::int64_t columns,
                     std::int64_t element_bytes = kElementBytes) {
    const std::int64_t stride = round_up(columns, 128 / element_bytes);
    return {take(rows * stride * element_bytes), rows, columns, stride};
  }

  /// Includes the room to align a workspace that starts anywhere.
  [[nodiscard]] std::size_t bytes_needed() const { return used_ == 0 ? 0 : used_ + kAlignment; }

 private:
  std::uintptr_t start_;
  std::size_t used_ = 0;
};

}  // namespace tilepipe
