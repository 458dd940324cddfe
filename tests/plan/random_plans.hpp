// Seeded shapes and plans for property tests.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <random>
#include <string>

#include "plan/plan.hpp"

namespace tilepipe {

/// Gives the same numbers with every standard library, so that a seed names a case.
class Draw {
 public:
  explicit Draw(int seed) : engine_(seed) {}

  int between(int least, int most) {
    return least + static_cast<int>(engine_() % (std::int64_t{most} - least + 1));
  }
  bool one_in(int chances) { return between(1, chances) == 1; }
  template <typename T>
  T one_of(std::initializer_list<T> values) {
    return values.begin()[between(0, static_cast<int>(values.size()) - 1)];
  }

 private:
  std::mt19937 engine_;
};

MainLoop random_main_loop(Draw& draw);

/// One to eight layers, in any precision. Sizes are often at or beside a multiple of a tile's.
ChainShape random_shape(Draw& draw, int most_tokens, int widest);

/// Any plan in which find_flaw() finds nothing.
Plan random_plan(Draw& draw, const ChainShape& shape);

/// What a failing test prints.
std::string describe_case(const ChainShape& shape, const Plan& plan);

}  // namespace tilepipe
