// The kernels that start and end a parallel call, order its ranks and add up its partial results.
// Each returns the launch's status.
#pragma once

#include <cuda_runtime_api.h>

#include "plan/exchange.hpp"

namespace tilepipe::kernels {

cudaError_t launch_entry(const Entry& entry, cudaStream_t stream);
cudaError_t launch_barrier(const RankBarrier& barrier, cudaStream_t stream);
cudaError_t launch_exit(const Exit& exit, cudaStream_t stream);
cudaError_t launch_sharing(const SharedChoices& choices, cudaStream_t stream);

/// Holds the barrier first, if there is one. The sum must not be empty.
cudaError_t launch_sum(const Sum& sum, const RankBarrier& barrier, int sms, cudaStream_t stream);

cudaError_t launch_fill_words(std::uint32_t* words, std::size_t count, std::uint32_t value,
                              cudaStream_t stream);
cudaError_t launch_sleep(int duration_ns, cudaStream_t stream);

/// A kernel's first launch would otherwise wait for those that are running.
cudaError_t load_exchange_kernels();

}  // namespace tilepipe::kernels
