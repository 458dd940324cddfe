// The autotuner shows what spills cost, so this file alone is built without the check for them.
#include "ladder/tiles.cuh"

namespace tilepipe::studies {

TiledKernel spilling_kernel() {
  return tiled_kernel<Tiling<128, 16, 16, 8>>();
}

}  // namespace tilepipe::studies
