tilepipe_add_part(api activation_gradient.cpp backends.cpp dispatch.cpp experts.cpp groups.cpp mixed_chain.cpp
                  operations.cpp plan_cache.cpp portable_check.cpp quantize.cpp
                  ragged_testbed.cpp testbed.cpp tune.cpp)
if(TILEPIPE_HAS_CUDA)
  target_link_libraries(tilepipe_api PRIVATE CUDA::toolkit)
endif()
