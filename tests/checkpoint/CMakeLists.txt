# The readers parse files from anywhere, so their tests compile them again with sanitizers.
include(CheckCXXSourceRuns)
set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
list(JOIN sanitizers " " CMAKE_REQUIRED_FLAGS)
check_cxx_source_runs("int main() {}" TILEPIPE_SANITIZERS_RUN)

set(readers input_file json_file npy output_file safetensors stored_float)
list(TRANSFORM readers REPLACE ".+" "${PROJECT_SOURCE_DIR}/tools/checkpoint/\\0.cpp")
add_executable(checkpoint_test npy_test.cpp output_file_test.cpp safetensors_test.cpp ${readers})
target_link_libraries(checkpoint_test PRIVATE tilepipe_core tilepipe_tools GTest::gmock
                                              GTest::gtest_main)
# Unoptimised code compiles several times faster under the sanitizers.
target_compile_options(checkpoint_test PRIVATE -O0)
target_compile_definitions(checkpoint_test PRIVATE _GLIBCXX_ASSERTIONS)
if(TILEPIPE_SANITIZERS_RUN)
  target_compile_options(checkpoint_test PRIVATE ${sanitizers})
  target_link_options(checkpoint_test PRIVATE ${sanitizers})
else()
  message(STATUS "tilepipe: sanitizers do not run here, so checkpoint_test is built without them")
endif()
gtest_discover_tests(checkpoint_test DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 300)
