tilepipe_add_part(cuda gpu.cpp memory.cpp partitions.cpp)
if(TILEPIPE_HAS_CUDA)
  target_sources(tilepipe_cuda PRIVATE backend.cpp chain_parameters.cpp driver.cpp
                                       portable_parameters.cpp runtime.cpp signal_pool.cpp tensor_map.cpp)
  target_link_libraries(tilepipe_cuda PRIVATE CUDA::toolkit)
  # The static runtime opens the driver on first use, so the library loads without one.
  target_link_libraries(tilepipe PRIVATE $<BUILD_INTERFACE:CUDA::cudart_static>)

  target_sources(tilepipe_cuda PRIVATE cublaslt_gemm.cpp cublaslt_library.cpp cublaslt_route.cpp
                                       graph_timer.cpp measuring.cpp)
  target_sources(tilepipe_cuda PRIVATE nccl.cpp nccl_library.cpp peers.cpp streams.cpp)
  target_compile_definitions(tilepipe_cuda
                             PRIVATE TILEPIPE_CUDA_LIBRARY_DIR="${CUDAToolkit_LIBRARY_DIR}")
  target_link_libraries(tilepipe PRIVATE ${CMAKE_DL_LIBS})
endif()
