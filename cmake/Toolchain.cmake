# Compilers, warnings and the helper that declares one part of the library.
if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

set(TILEPIPE_HAS_CUDA OFF)
if(TILEPIPE_CUDA)
  find_package(CUDAToolkit 13.0 QUIET)
  if(CUDAToolkit_FOUND)
    set(TILEPIPE_HAS_CUDA ON)
    if(NOT CMAKE_CUDA_COMPILER)
      set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
    endif()
    # Each target names its own architectures: older CMake versions cannot spell sm_90a.
    set(CMAKE_CUDA_ARCHITECTURES OFF)
    set(CMAKE_CUDA_STANDARD 20)
    enable_language(CUDA)
    # CMake before 3.25.2 does not know that nvcc has C++20.
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
    set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  elseif(NOT TILEPIPE_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "TILEPIPE_CUDA is ON, but no CUDA toolkit 13.0 or later was found")
  endif()
endif()
if(NOT TILEPIPE_HAS_CUDA)
  message(STATUS "tilepipe: building the CPU back end only (the GPU one needs CUDA 13)")
endif()

add_library(tilepipe_settings INTERFACE)
target_include_directories(tilepipe_settings INTERFACE ${PROJECT_SOURCE_DIR}/include
                                                       ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(
  tilepipe_settings INTERFACE TILEPIPE_HAS_CUDA=$<BOOL:${TILEPIPE_HAS_CUDA}>
                              TILEPIPE_VERSION="${PROJECT_VERSION}")
target_compile_options(
  tilepipe_settings INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow;-Werror=switch>"
                              "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xptxas=-warn-spills>")
# Lowering a call copies structs of some hundred bytes, for which GCC's `rep movs` is slow to start.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  target_compile_options(tilepipe_settings
                         INTERFACE $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-mstringop-strategy=libcall>)
endif()
if(TILEPIPE_WERROR)
  target_compile_options(
    tilepipe_settings INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:-Werror>"
                                "$<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings;-Xptxas=-Werror>")
endif()

# Declares the target tilepipe_<name> for one folder of src/ and links it into the library.
function(tilepipe_add_part name)
  add_library(tilepipe_${name} OBJECT ${ARGN})
  target_link_libraries(tilepipe_${name} PRIVATE tilepipe_settings)
  target_link_libraries(tilepipe PRIVATE $<BUILD_INTERFACE:tilepipe_${name}>)
endfunction()

# For kernels that need nothing of a particular GPU. A driver cannot compile the PTX of a newer
# toolkit, so only GPUs past Blackwell rely on that.
function(tilepipe_compile_for_every_gpu target)
  set(flags --generate-code=arch=compute_80,code=sm_80
            "--generate-code=arch=compute_90,code=[sm_90,sm_100,sm_120,compute_90]")
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")
endfunction()

# Sets the variable `name` to the given small .cu files, or in a unity build to one file that includes
# them all: most of nvcc's time for them goes into the headers that they share.
function(tilepipe_join_cuda_files name)
  set(files ${ARGN})
  if(TILEPIPE_UNITY_BUILD)
    list(TRANSFORM files REPLACE "(.+)" "#include \"${CMAKE_CURRENT_SOURCE_DIR}/\\1\"\n")
    string(JOIN "" includes ${files})
    set(files ${CMAKE_CURRENT_BINARY_DIR}/${name}.cu)
    file(CONFIGURE OUTPUT ${files} CONTENT "${includes}")
  endif()
  set(${name} ${files} PARENT_SCOPE)
endfunction()
