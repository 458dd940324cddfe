# A project of its own, built against an installed tilepipe:
#
#   cmake -S examples -B build-example -DCMAKE_PREFIX_PATH=<prefix> && cmake --build build-example
cmake_minimum_required(VERSION 3.22)
project(tilepipe_example LANGUAGES CXX)

find_package(tilepipe 0.1 REQUIRED)
add_executable(mlp mlp.cpp)
target_link_libraries(mlp PRIVATE tilepipe::tilepipe)

# tilepipe takes pointers, so only allocating GPU memory needs the toolkit.
find_package(CUDAToolkit QUIET)
if(CUDAToolkit_FOUND)
  target_link_libraries(mlp PRIVATE CUDA::cudart_static)
  target_compile_definitions(mlp PRIVATE WITH_CUDA)
endif()
