// Runs the parts of a parallel call, other than fused steps, on either back end. A GPU must be
// current. On the CPU each returns when done.
#pragma once

#include <span>

#include "core/shape.hpp"
#include "core/staging.hpp"
#include "cuda/cublaslt_route.hpp"
#include "plan/exchange.hpp"

namespace tilepipe {

void run_entry(const Entry& entry, const Execution& execution);
void run_meeting(const Meeting& meeting, const Execution& execution);
void run_exit(const Exit& exit, const Execution& execution);
/// Holds the meeting first, if there is one.
void run_sum(const Sum& sum, const Meeting& meeting, const Execution& execution);
void run_copy(DType dtype, const Copy& copy, const Execution& execution);
void run_fill(std::span<std::uint32_t> words, std::uint32_t value, const Execution& execution);
void run_sleep(int duration_ns, const Execution& execution);

/// All matrices have aligned rows. Our own back ends stand in for cuBLASLt on the CPU, and for
/// quantised weights.
void run_library(const Chain& chain, const gpu::CublasLtChoice& choice, const Execution& execution);
std::size_t library_workspace_size(const ChainShape& shape, Device device);

}  // namespace tilepipe
