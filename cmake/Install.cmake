# Installs the library, its public headers and the package that find_package(tilepipe) reads.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_directory ${CMAKE_INSTALL_LIBDIR}/cmake/tilepipe)

install(TARGETS tilepipe EXPORT tilepipe)
install(DIRECTORY include/tilepipe TYPE INCLUDE)
# The library has no public dependency, so its exported target is the whole package file.
install(EXPORT tilepipe NAMESPACE tilepipe:: FILE tilepipeConfig.cmake
        DESTINATION ${package_directory})
# Source that was written for an earlier release still compiles.
write_basic_package_version_file(tilepipeConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/tilepipeConfigVersion.cmake DESTINATION ${package_directory})

if(TILEPIPE_BUILD_TESTS)
  add_test(
    NAME Install.TheExampleBuildsAndRuns
    COMMAND ${CMAKE_COMMAND} -DSOURCE=${PROJECT_SOURCE_DIR} -DBUILD=${PROJECT_BINARY_DIR}
            -DCXX=${CMAKE_CXX_COMPILER} -DGENERATOR=${CMAKE_GENERATOR} -P
            ${PROJECT_SOURCE_DIR}/tests/install/install_test.cmake)
  # It takes longest, so it starts first.
  set_tests_properties(Install.TheExampleBuildsAndRuns PROPERTIES TIMEOUT 300 COST 100)
endif()
