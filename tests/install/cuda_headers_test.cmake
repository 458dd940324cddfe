# Some machines also have CUDA's headers on the compiler's own path. There a target that fails to
# link CUDA::toolkit still compiles, but nowhere else.
execute_process(COMMAND ${NINJA} -C ${BUILD} -t deps OUTPUT_VARIABLE listing
                COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "[^ \n]*/(cuda|cuda_runtime_api|cublasLt)\\.h\n" headers "${listing}")
if(NOT headers)
  message(FATAL_ERROR "No compiled file includes a CUDA header")
endif()
list(REMOVE_DUPLICATES headers)
foreach(header IN LISTS headers)
  string(STRIP "${header}" header)
  cmake_path(IS_PREFIX TOOLKIT "${header}" NORMALIZE is_in_toolkit)
  if(NOT is_in_toolkit)
    message(FATAL_ERROR "A target includes ${header} without linking CUDA::toolkit")
  endif()
endforeach()
