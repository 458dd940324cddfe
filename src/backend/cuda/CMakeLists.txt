file(GLOB sources CONFIGURE_DEPENDS *.cpp)
tilepipe_add_part(cuda ${sources})
target_link_libraries(tilepipe_cuda PRIVATE CUDA::toolkit)
target_compile_definitions(tilepipe_cuda PRIVATE TILEPIPE_CUDA_LIBRARY_DIR="${CUDAToolkit_LIBRARY_DIR}")
# The static runtime opens the driver on first use, so the library loads without one.
target_link_libraries(tilepipe PRIVATE $<BUILD_INTERFACE:CUDA::cudart_static> ${CMAKE_DL_LIBS})
