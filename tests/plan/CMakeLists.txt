add_library(tilepipe_checker STATIC checker.cpp)
target_include_directories(tilepipe_checker PUBLIC ..)
target_link_libraries(tilepipe_checker PUBLIC tilepipe_internal)

tilepipe_add_test(plan_test checker_test.cpp core_test.cpp plan_test.cpp planner_test.cpp
                  parallel_plan_test.cpp prepared_call_test.cpp quantize_test.cpp quantized_weight_test.cpp ragged_test.cpp
                  random_plans.cpp scheduler_test.cpp tables_test.cpp)
target_link_libraries(plan_test PRIVATE tilepipe_checker)
# Enough for the property tests' loops, and much quicker to compile than the default.
target_compile_options(plan_test PRIVATE -O1)
