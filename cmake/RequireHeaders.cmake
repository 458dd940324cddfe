# Provides TARGET: from the installed package `name`, or else from the folder HEADERS of the archive
# at URL. Only the archive's headers are used, so its own build and install rules never run.
function(tilepipe_require_headers name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "TARGET;MINIMUM;DEBIAN;URL;SHA256;HEADERS;DEFINE" "")
  find_package(${name} QUIET CONFIG)
  if(${name}_FOUND AND ${name}_VERSION VERSION_GREATER_EQUAL arg_MINIMUM)
    return()
  elseif(${name}_FOUND)
    message(FATAL_ERROR "tilepipe needs ${name} ${arg_MINIMUM} or later, but found "
                        "${${name}_VERSION}. To download it instead, pass "
                        "-DCMAKE_DISABLE_FIND_PACKAGE_${name}=ON")
  endif()

  set(folder ${PROJECT_BINARY_DIR}/downloads/${name}-${arg_SHA256})
  if(NOT EXISTS ${folder})
    message(STATUS "tilepipe: ${name} is not installed, so it comes from ${arg_URL}")
    set(archive ${folder}.archive)
    file(DOWNLOAD ${arg_URL} ${archive} STATUS status TLS_VERIFY ON INACTIVITY_TIMEOUT 60)
    list(POP_FRONT status failed reason)
    if(NOT failed)
      file(SHA256 ${archive} checksum)
      set(reason "its checksum is not the expected one")
    endif()
    if(failed OR NOT checksum STREQUAL arg_SHA256)
      message(FATAL_ERROR "tilepipe needs ${name} ${arg_MINIMUM} or later. Install it (on Debian "
                          "and Ubuntu: apt-get install ${arg_DEBIAN}), or add its folder to "
                          "CMAKE_PREFIX_PATH. Downloading ${arg_URL} failed: ${reason}")
    endif()
    # An interrupted extraction must not pass for a whole one.
    file(ARCHIVE_EXTRACT INPUT ${archive} DESTINATION ${folder}.partial)
    file(GLOB top_folder ${folder}.partial/*)
    file(RENAME ${top_folder} ${folder})
  endif()
  add_library(${arg_TARGET} INTERFACE IMPORTED)
  target_include_directories(${arg_TARGET} INTERFACE ${folder}/${arg_HEADERS})
  target_compile_definitions(${arg_TARGET} INTERFACE ${arg_DEFINE})
endfunction()
