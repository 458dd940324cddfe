// Stands in for the GPU under the cuBLASLt route. The real library keeps the descriptors; products
// and the pointwise pass run on the host, by the rules that cuBLASLt documents.
#pragma once

#include <vector>

namespace tilepipe::gpu {

/// Added to the rank of a candidate whose clusters were made pairs.
inline constexpr int kInPairs = 100;

struct HostGpu {
  bool has_epilogues = true;
  std::vector<int> products = {};  ///< The rank of each product's candidate.
  int pointwise_passes = 0;
};

HostGpu& host_gpu();

}  // namespace tilepipe::gpu
