find_package(GTest REQUIRED)
include(GoogleTest)

# Declares one GoogleTest program that sees the library's internals.
function(tilepipe_add_test name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE tilepipe_internal GTest::gtest_main)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 300)
endfunction()

foreach(suite plan measure protocol parallel install)
  add_subdirectory(${suite})
endforeach()
if(TILEPIPE_BUILD_CLI)
  foreach(suite checkpoint cli sim)
    add_subdirectory(${suite})
  endforeach()
endif()
