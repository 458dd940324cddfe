// Spares a repeated dense call its lowering. In a decoding loop, an allocator that caches its
// blocks gives each layer the same addresses at every step.
#pragma once

#include <memory>

#include "program/prepared_call.hpp"

namespace tilepipe {

/// A prepared call, on loan from a small table of this thread's. Other calls may run meanwhile.
class RecentCall {
 public:
  /// As PreparedCall's constructor, but `chain` need not outlive it.
  RecentCall(const Chain& chain, const Execution& execution);
  ~RecentCall();
  RecentCall(const RecentCall&) = delete;
  RecentCall& operator=(const RecentCall&) = delete;

  [[nodiscard]] PreparedCall& prepared() const;

 private:
  struct Lowered;
  static std::unique_ptr<Lowered>& place_of(const Chain& chain);

  std::unique_ptr<Lowered>& place_;
  std::unique_ptr<Lowered> lowered_;
};

}  // namespace tilepipe
