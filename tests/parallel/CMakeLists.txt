tilepipe_add_test(parallel_test block_test.cpp capabilities_test.cpp group_test.cpp ipc_memory_test.cpp
                  subject.cpp)
target_link_libraries(parallel_test PRIVATE GTest::gmock)
target_compile_options(parallel_test PRIVATE -O0)
if(TILEPIPE_HAS_CUDA)
  target_sources(parallel_test PRIVATE partition_test.cpp)
endif()
