tilepipe_add_test(sim_test call_test.cpp engine_test.cpp machine_test.cpp published_test.cpp)
target_link_libraries(sim_test PRIVATE tilepipe_sim tilepipe_internal GTest::gmock)
target_compile_definitions(sim_test PRIVATE MACHINES="${PROJECT_SOURCE_DIR}/machines")
target_compile_options(sim_test PRIVATE -O0)
