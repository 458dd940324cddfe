tilepipe_add_part(protocol dependencies.cpp pipeline.cpp placement.cpp thread_runner.cpp
                  tile_trace.cpp write_index.cpp)
if(TILEPIPE_HAS_CUDA)
  target_sources(tilepipe_protocol PRIVATE gpu_runner.cpp close_launch.cu)
  target_link_libraries(tilepipe_protocol PRIVATE CUDA::toolkit)
  tilepipe_compile_for_every_gpu(tilepipe_protocol)
else()
  target_sources(tilepipe_protocol PRIVATE no_gpu_runner.cpp)
endif()
