cmake_minimum_required(VERSION 3.22)
project(tilepipe VERSION 0.2.0 LANGUAGES CXX)

set(TILEPIPE_CUDA AUTO CACHE STRING "Build the GPU back end: ON, OFF or AUTO")
option(TILEPIPE_BUILD_CLI "Build the tilepipe command" ON)
option(TILEPIPE_BUILD_PYTHON "Build the Python extension" OFF)
option(TILEPIPE_BUILD_TESTS "Build the C++ tests" OFF)
option(TILEPIPE_WERROR "Treat warnings and register spills as errors" OFF)
option(TILEPIPE_UNITY_BUILD "Compile each target as one file: quicker from scratch" OFF)
option(TILEPIPE_QUICK_BUILD "For checks without a GPU: less optimisation of host code" OFF)

include(cmake/Toolchain.cmake)
include(cmake/Dependencies.cmake)

add_library(tilepipe SHARED)
add_library(tilepipe::tilepipe ALIAS tilepipe)
# A new field changes a struct's layout, so a program loads only the minor version that it was built
# for. A wheel's library serves only that wheel, which cannot hold symbolic links.
if(NOT SKBUILD)
  set_target_properties(tilepipe PROPERTIES SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
endif()
target_compile_features(tilepipe PUBLIC cxx_std_20)
target_include_directories(tilepipe PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                           $<INSTALL_INTERFACE:include>)

# The project's own tools and tests link this to reach the headers under src/.
add_library(tilepipe_internal INTERFACE)
target_link_libraries(tilepipe_internal INTERFACE tilepipe tilepipe_settings)

# Ninja starts with what is declared first, and the kernels take longest.
if(TILEPIPE_HAS_CUDA)
  add_subdirectory(src/kernels)
endif()
foreach(part core plan backend runtime program measure api parallel protocol)
  add_subdirectory(src/${part})
endforeach()
if(TILEPIPE_BUILD_CLI)
  add_subdirectory(tools)
endif()
if(TILEPIPE_BUILD_PYTHON)
  add_subdirectory(python)
endif()
if(TILEPIPE_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

if(TILEPIPE_UNITY_BUILD)
  include(cmake/UnityBuild.cmake)
endif()
if(TILEPIPE_QUICK_BUILD)
  include(cmake/QuickBuild.cmake)
endif()
include(cmake/Install.cmake)
