tilepipe_add_test(cli_test counters_test.cpp call_checker_test.cpp
                  ${PROJECT_SOURCE_DIR}/tools/cli/call_checker.cpp ${PROJECT_SOURCE_DIR}/tools/studies/counters.cpp)
target_include_directories(cli_test PRIVATE ${PROJECT_SOURCE_DIR}/tools/cli ${PROJECT_SOURCE_DIR}/tools/studies)
target_link_libraries(cli_test PRIVATE tilepipe_tools GTest::gmock)
target_compile_options(cli_test PRIVATE -O0)
