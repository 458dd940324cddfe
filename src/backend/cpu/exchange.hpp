// The passes of kernels/exchange.hpp on the calling thread.
#pragma once

#include "plan/exchange.hpp"

namespace tilepipe::cpu {

void enter(const Entry& entry);
void pass_barrier(const RankBarrier& barrier);
void leave(const Exit& exit);
void add_up(const Sum& sum);

}  // namespace tilepipe::cpu
