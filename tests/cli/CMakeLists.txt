tilepipe_add_test(cli_test counters_test.cpp selftest_rig_test.cpp
                  ${PROJECT_SOURCE_DIR}/cli/selftest_rig.cpp ${PROJECT_SOURCE_DIR}/studies/counters.cpp)
target_include_directories(cli_test PRIVATE ${PROJECT_SOURCE_DIR}/cli ${PROJECT_SOURCE_DIR}/studies)
target_link_libraries(cli_test PRIVATE GTest::gmock)
target_compile_options(cli_test PRIVATE -O0)
