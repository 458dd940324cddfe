tilepipe_add_test(measure_test cache_test.cpp reference_test.cpp search_test.cpp timing_test.cpp
                  trace_test.cpp tune_test.cpp)
target_link_libraries(measure_test PRIVATE GTest::gmock)
target_compile_definitions(measure_test PRIVATE CACHE_V1="${CMAKE_CURRENT_SOURCE_DIR}/cache_v1")
# Test code compiles several times faster unoptimised; the library under it stays optimised.
target_compile_options(measure_test PRIVATE -O0)

# It replaces the library's list of GPUs, so it is a program of its own.
tilepipe_add_test(other_gpus_test other_gpus_test.cpp)
target_link_libraries(other_gpus_test PRIVATE tilepipe_checker)
target_compile_options(other_gpus_test PRIVATE -O0)

# The route's own sources, linked to a host imitation of the GPU, so this runs without one.
if(TILEPIPE_HAS_CUDA AND TARGET CUDA::cublasLt)
  add_executable(
    cublaslt_route_test
    cublaslt_route_test.cpp
    host_gpu.cpp
    ${PROJECT_SOURCE_DIR}/src/backend/cuda/cublaslt_gemm.cpp
    ${PROJECT_SOURCE_DIR}/src/backend/cuda/cublaslt_route.cpp)
  target_link_libraries(cublaslt_route_test PRIVATE tilepipe_internal CUDA::cublasLt
                                                    GTest::gtest_main)
  target_compile_options(cublaslt_route_test PRIVATE -O0)
  gtest_discover_tests(cublaslt_route_test DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 300)
endif()
