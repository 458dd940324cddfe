include(GNUInstallDirs)

add_executable(
  tilepipe_cli
  bench.cpp
  bench_devices.cpp
  bench_experts.cpp
  bench_suite.cpp
  checkpoint_block.cpp
  device_set.cpp
  expert_problem.cpp
  main.cpp
  parallel_problem.cpp
  parallel_testbed.cpp
  presets.cpp
  problem.cpp
  progress.cpp
  report.cpp
  run.cpp
  scheduler_race.cpp
  selftest.cpp
  selftest_portable.cpp
  selftest_quantized.cpp
  selftest_rig.cpp
  selftest_strategies.cpp
  simulate.cpp
  strategy_race.cpp
  study.cpp
  table.cpp
  trace.cpp
  trace_devices.cpp
  traced_call.cpp
  traced_devices.cpp
  trial.cpp
  tune.cpp
  weight_format.cpp
)
target_link_libraries(tilepipe_cli PRIVATE tilepipe_internal CLI11::CLI11)
if(TILEPIPE_HAS_CUDA)
  add_subdirectory(../studies ${PROJECT_BINARY_DIR}/studies)
  target_link_libraries(tilepipe_cli PRIVATE tilepipe_studies CUDA::toolkit)
endif()
# The library does the work, and CLI11 and JSON take long to optimise.
target_compile_options(tilepipe_cli PRIVATE $<$<CONFIG:Release>:-O1>)
set_target_properties(tilepipe_cli PROPERTIES OUTPUT_NAME tilepipe
                                              INSTALL_RPATH "$ORIGIN/../${CMAKE_INSTALL_LIBDIR}")
install(TARGETS tilepipe_cli)
