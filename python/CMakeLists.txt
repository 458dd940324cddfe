# The extension, and an importable package in the build tree: PYTHONPATH=<build>/python.
# scikit-build-core brings a newer FindPython to older CMake versions.
if(SKBUILD OR CMAKE_VERSION VERSION_GREATER_EQUAL 3.26)
  set(stable_abi_component Development.SABIModule)
endif()
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
             OPTIONAL_COMPONENTS ${stable_abi_component})
if(NOT nanobind_ROOT)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                  OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
find_package(nanobind CONFIG REQUIRED)

set(package_directory ${CMAKE_CURRENT_BINARY_DIR}/tilepipe)

file(GLOB extension_sources CONFIGURE_DEPENDS src/*.cpp)
nanobind_add_module(tilepipe_python STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${extension_sources})
target_link_libraries(tilepipe_python PRIVATE tilepipe_internal)
set_target_properties(
  tilepipe_python PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package_directory}
                             INSTALL_RPATH $ORIGIN)

file(GLOB modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} tilepipe/*.py)
foreach(module IN LISTS modules ITEMS _tilepipe_vllm.py)
  set(source ${CMAKE_CURRENT_SOURCE_DIR}/${module})
  set(copy ${CMAKE_CURRENT_BINARY_DIR}/${module})
  add_custom_command(OUTPUT ${copy} COMMAND ${CMAKE_COMMAND} -E copy ${source} ${copy}
                     DEPENDS ${source})
  list(APPEND copies ${copy})
endforeach()
add_custom_target(tilepipe_package ALL DEPENDS tilepipe_python ${copies})

# What a wheel holds beside the package's Python files. A plain `cmake --install` leaves it out.
set(in_wheel COMPONENT wheel EXCLUDE_FROM_ALL)
install(TARGETS tilepipe_python LIBRARY DESTINATION tilepipe ${in_wheel})
install(TARGETS tilepipe LIBRARY DESTINATION tilepipe ${in_wheel})
install(FILES _tilepipe_vllm.py DESTINATION . ${in_wheel})
if(SKBUILD)
  # The command finds the cuBLASLt and NCCL that pip installs for torch, without importing torch.
  set(folders cu13 cublas nccl)
  list(TRANSFORM folders REPLACE ".+" "$ORIGIN/../nvidia/\\0/lib")
  set_target_properties(tilepipe PROPERTIES INSTALL_RPATH "${folders}")
endif()
if(TARGET tilepipe_cli)
  install(TARGETS tilepipe_cli RUNTIME DESTINATION tilepipe/bin ${in_wheel})
  install(FILES _tilepipe_command.py _tilepipe_plot.py DESTINATION . ${in_wheel})
endif()
