# Parses other projects' headers once for all targets that are compiled alike. That hides a missing
# #include from the compiler, but not from clang-tidy, which runs without these.
include(${CMAKE_CURRENT_LIST_DIR}/Targets.cmake)

set(common_headers
    <algorithm> <array> <atomic> <chrono> <cmath> <filesystem> <functional> <map> <memory> <mutex>
    <numeric> <optional> <random> <set> <span> <string> <thread> <vector> <fmt/format.h>
    <nlohmann/json.hpp>)
set(empty_source ${PROJECT_BINARY_DIR}/generated/empty.cpp)
file(CONFIGURE OUTPUT ${empty_source} CONTENT "")

add_library(library_headers OBJECT ${empty_source})
target_link_libraries(library_headers PRIVATE tilepipe_settings)
target_precompile_headers(library_headers PRIVATE ${common_headers})

if(TILEPIPE_BUILD_TESTS)
  find_package(GTest REQUIRED)
  # GCC uses a precompiled header only under the flags that made it, an executable's included.
  foreach(level O0 O1)
    add_executable(test_headers_${level} ${empty_source})
    target_compile_options(test_headers_${level} PRIVATE -${level})
    target_link_libraries(test_headers_${level} PRIVATE tilepipe_settings GTest::gtest_main)
    target_precompile_headers(test_headers_${level} PRIVATE ${common_headers} <gmock/gmock.h>)
  endforeach()
endif()

tilepipe_find_compiled_targets(targets ${PROJECT_SOURCE_DIR})
foreach(target IN LISTS targets)
  get_target_property(directory ${target} SOURCE_DIR)
  file(RELATIVE_PATH directory ${PROJECT_SOURCE_DIR} ${directory})
  get_target_property(type ${target} TYPE)
  get_target_property(sources ${target} SOURCES)
  get_target_property(options ${target} COMPILE_OPTIONS)
  if(NOT sources MATCHES "\\.cpp" OR options MATCHES "-fsanitize")
    continue()
  elseif(directory MATCHES "^src/")
    target_precompile_headers(${target} REUSE_FROM library_headers)
  elseif(directory MATCHES "^tests/" AND type STREQUAL EXECUTABLE AND options MATCHES ".*-(O[01])")
    target_precompile_headers(${target} REUSE_FROM test_headers_${CMAKE_MATCH_1})
  endif()
endforeach()
