if(TILEPIPE_HAS_CUDA)
  add_library(old_driver MODULE old_driver.cpp)
  tilepipe_add_test(requirements_test requirements_test.cpp)
  target_link_libraries(requirements_test PRIVATE GTest::gmock CUDA::toolkit ${CMAKE_DL_LIBS})
  target_compile_definitions(requirements_test PRIVATE OLD_DRIVER="$<TARGET_FILE:old_driver>")
  target_compile_options(requirements_test PRIVATE -O0)
  add_dependencies(requirements_test old_driver)

  if(CMAKE_GENERATOR STREQUAL "Ninja")
    add_test(NAME Install.CudaHeadersComeFromTheToolkit
             COMMAND ${CMAKE_COMMAND} -DNINJA=${CMAKE_MAKE_PROGRAM} -DBUILD=${PROJECT_BINARY_DIR}
                     -DTOOLKIT=${CUDAToolkit_BIN_DIR}/.. -P
                     ${CMAKE_CURRENT_SOURCE_DIR}/cuda_headers_test.cmake)
  endif()
endif()
