# Each dependency comes from the system if it is there, and is downloaded otherwise. By default all
# are used header-only, so the installed library depends on none of them.
include(${CMAKE_CURRENT_LIST_DIR}/RequireHeaders.cmake)

find_package(Threads REQUIRED)
tilepipe_require_headers(
  Eigen3 TARGET Eigen3::Eigen MINIMUM 3.4 DEBIAN libeigen3-dev HEADERS .
  URL https://gitlab.com/libeigen/eigen/-/archive/3.4.0/eigen-3.4.0.tar.gz
  SHA256 8586084f71f9bde545ee7fa6d00288b264a2b7ac3607b974e54d13e7162c1c72)
tilepipe_require_headers(
  fmt TARGET fmt::fmt-header-only MINIMUM 8.1 DEBIAN libfmt-dev HEADERS include
  DEFINE FMT_HEADER_ONLY=1
  URL https://github.com/fmtlib/fmt/archive/refs/tags/9.1.0.tar.gz
  SHA256 5dea48d1fcddc3ec571ce2058e13910a0d4a6bab4cc09a809d8b1dd1c88ae6f2)
tilepipe_require_headers(
  nlohmann_json TARGET nlohmann_json::nlohmann_json MINIMUM 3.10 DEBIAN nlohmann-json3-dev
  HEADERS include
  URL https://github.com/nlohmann/json/releases/download/v3.11.2/json.tar.xz
  SHA256 8c4b26bf4b422252e13f332bc5e388ec0ab5c3443d24399acb675e68278d341f)
if(TILEPIPE_BUILD_CLI)
  tilepipe_require_headers(
    CLI11 TARGET CLI11::CLI11 MINIMUM 2.1 DEBIAN libcli11-dev HEADERS include
    URL https://github.com/CLIUtils/CLI11/archive/refs/tags/v2.1.2.tar.gz
    SHA256 26291377e892ba0e5b4972cdfd4a2ab3bf53af8dac1f4ea8fe0d1376b625c8cb)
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
