# Each dependency comes from the system if it is there, and is downloaded otherwise. By default all
# are used header-only, so the installed library depends on none of them.
include(FetchContent)
if(POLICY CMP0135)
  cmake_policy(SET CMP0135 NEW)
endif()

# Provides `target`, from the package `name` or else from the folder `headers` of an archive. Only
# the archive's headers are used, so its own build and install rules never run.
function(tilepipe_require_headers name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "TARGET;MINIMUM;URL;HEADERS;DEFINE" "")
  find_package(${name} QUIET CONFIG)
  if(${name}_FOUND AND ${name}_VERSION VERSION_GREATER_EQUAL arg_MINIMUM)
    return()
  elseif(${name}_FOUND)
    message(FATAL_ERROR "tilepipe needs ${name} ${arg_MINIMUM} or later, but found "
                        "${${name}_VERSION}. To download it instead, pass "
                        "-DCMAKE_DISABLE_FIND_PACKAGE_${name}=ON")
  endif()
  message(STATUS "tilepipe: ${name} is not installed, so it comes from ${arg_URL}")
  FetchContent_Declare(${name} URL ${arg_URL} SOURCE_SUBDIR headers-only)
  FetchContent_MakeAvailable(${name})
  FetchContent_GetProperties(${name} SOURCE_DIR source_directory)
  add_library(${arg_TARGET} INTERFACE IMPORTED)
  target_include_directories(${arg_TARGET} INTERFACE ${source_directory}/${arg_HEADERS})
  target_compile_definitions(${arg_TARGET} INTERFACE ${arg_DEFINE})
endfunction()

find_package(Threads REQUIRED)
tilepipe_require_headers(
  Eigen3 TARGET Eigen3::Eigen MINIMUM 3.4 HEADERS .
  URL https://gitlab.com/libeigen/eigen/-/archive/3.4.0/eigen-3.4.0.tar.gz)
tilepipe_require_headers(
  fmt TARGET fmt::fmt-header-only MINIMUM 8.1 HEADERS include DEFINE FMT_HEADER_ONLY=1
  URL https://github.com/fmtlib/fmt/archive/refs/tags/9.1.0.tar.gz)
tilepipe_require_headers(
  nlohmann_json TARGET nlohmann_json::nlohmann_json MINIMUM 3.10 HEADERS include
  URL https://github.com/nlohmann/json/releases/download/v3.11.2/json.tar.xz)
if(TILEPIPE_BUILD_CLI)
  tilepipe_require_headers(
    CLI11 TARGET CLI11::CLI11 MINIMUM 2.1 HEADERS include
    URL https://github.com/CLIUtils/CLI11/archive/refs/tags/v2.1.2.tar.gz)
endif()

# Header-only fmt is compiled again in every file that uses it, which doubles the build's time.
option(TILEPIPE_LINK_FMT "Link the system's fmt: quicker to build, but needed at run time" OFF)
if(TILEPIPE_LINK_FMT AND TARGET fmt::fmt)
  target_link_libraries(tilepipe_settings INTERFACE fmt::fmt)
else()
  target_link_libraries(tilepipe_settings INTERFACE fmt::fmt-header-only)
endif()
target_link_libraries(tilepipe_settings INTERFACE Threads::Threads Eigen3::Eigen
                                                  nlohmann_json::nlohmann_json)
