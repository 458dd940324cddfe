#pragma once

/// Marks a function that kernels and host code share. Plain C++ compilers see an inline function.
#ifdef __CUDACC__
#define TILEPIPE_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define TILEPIPE_HOST_DEVICE inline
#endif
