# The command, and the parts that only it needs.
add_library(tilepipe_tools INTERFACE)
target_include_directories(tilepipe_tools INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(tilepipe_tools INTERFACE tilepipe_settings)

# Declares tilepipe_<name>. It compiles without waiting for the library's kernels.
function(tilepipe_add_tool name)
  add_library(tilepipe_${name} STATIC ${ARGN})
  target_link_libraries(tilepipe_${name} PUBLIC tilepipe_tools)
endfunction()

add_subdirectory(checkpoint)
add_subdirectory(sim)
if(TILEPIPE_HAS_CUDA)
  add_subdirectory(studies)
endif()
add_subdirectory(cli ${PROJECT_BINARY_DIR}/cli)
