# Each program costs seconds to compile and to lint, so tests share one where their flags allow.
function(tilepipe_add_protocol_test name)
  add_executable(${name} ${name}.cpp ${ARGN})
  target_link_libraries(${name} PRIVATE tilepipe_settings GTest::gmock GTest::gtest_main)
  target_compile_options(${name} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O1>)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 300)
endfunction()

tilepipe_add_protocol_test(pipeline_test interleavings_test.cpp)
target_link_libraries(pipeline_test PRIVATE tilepipe)

include(CheckCXXSourceRuns)
set(CMAKE_REQUIRED_FLAGS -fsanitize=thread)
check_cxx_source_runs("int main() {}" TILEPIPE_THREAD_SANITIZER_RUNS)
if(TILEPIPE_THREAD_SANITIZER_RUNS)
  set(cpu_sources backend.cpp decode.cpp rows.cpp tile.cpp widen.cpp workers.cpp)
  list(TRANSFORM cpu_sources PREPEND ${PROJECT_SOURCE_DIR}/src/backend/cpu/)
  tilepipe_add_protocol_test(thread_sanitizer_test ${cpu_sources})
  target_link_libraries(thread_sanitizer_test PRIVATE tilepipe)
  # The queue is all in headers, so the library itself need not be instrumented.
  tilepipe_add_protocol_test(queue_sanitizer_test)
  target_link_libraries(queue_sanitizer_test PRIVATE tilepipe)
  foreach(test thread_sanitizer_test queue_sanitizer_test)
    target_compile_options(${test} PRIVATE -fsanitize=thread -g1)
    target_link_options(${test} PRIVATE -fsanitize=thread)
  endforeach()
else()
  message(STATUS "tilepipe: ThreadSanitizer does not run here, so its tests are left out")
endif()

if(NOT TILEPIPE_HAS_CUDA)
  return()
endif()

function(tilepipe_compile_for target)
  foreach(architecture ${ARGN})
    set(flag "--generate-code=arch=compute_${architecture},code=sm_${architecture}")
    target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${flag}>")
  endforeach()
endfunction()

tilepipe_add_protocol_test(gpu_pipeline_test handover_test.cpp partitions_test.cpp gpu_kernels.cu
                           handover.cu)
target_link_libraries(gpu_pipeline_test PRIVATE tilepipe CUDA::toolkit)
tilepipe_compile_for(gpu_pipeline_test 90a)

add_library(signal_client OBJECT signal_client.cu)
target_link_libraries(signal_client PRIVATE tilepipe_settings)
tilepipe_compile_for(signal_client 90a 100a 100f 103a 120a)

# One of the Hopper kernel's variants, and only as far as PTX.
add_library(ptx_subject OBJECT ptx_subject.cu)
target_link_libraries(ptx_subject PRIVATE tilepipe_settings)
target_compile_options(ptx_subject PRIVATE --gpu-architecture=compute_90a)
set_target_properties(ptx_subject PROPERTIES CUDA_PTX_COMPILATION ON)
# The portable kernel as Blackwell gets it.
add_library(portable_ptx OBJECT ${PROJECT_SOURCE_DIR}/src/kernels/portable/kernel.cu)
target_link_libraries(portable_ptx PRIVATE tilepipe_settings)
target_compile_options(portable_ptx PRIVATE --gpu-architecture=compute_100)
set_target_properties(portable_ptx PROPERTIES CUDA_PTX_COMPILATION ON)
target_sources(pipeline_test PRIVATE portable_ptx_test.cpp ptx_kernel.cpp ptx_order_test.cpp)
target_compile_definitions(pipeline_test PRIVATE PTX_FILE="$<TARGET_OBJECTS:ptx_subject>"
                                                 PORTABLE_PTX_FILE="$<TARGET_OBJECTS:portable_ptx>")
add_dependencies(pipeline_test portable_ptx ptx_subject signal_client)
