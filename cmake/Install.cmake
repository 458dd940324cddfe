# Installs the library, its public headers and the package that find_package(tilepipe) reads.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_directory ${CMAKE_INSTALL_LIBDIR}/cmake/tilepipe)

# A CUDA toolkit is rarely on the loader's own path.
set_target_properties(tilepipe PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)

install(TARGETS tilepipe EXPORT tilepipe)
install(DIRECTORY include/tilepipe TYPE INCLUDE)
# The library has no public dependency, so its exported target is the whole package file.
install(EXPORT tilepipe NAMESPACE tilepipe:: FILE tilepipeConfig.cmake
        DESTINATION ${package_directory})
write_basic_package_version_file(tilepipeConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/tilepipeConfigVersion.cmake DESTINATION ${package_directory})
