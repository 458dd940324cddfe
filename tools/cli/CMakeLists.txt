include(GNUInstallDirs)

add_executable(
  tilepipe_cli
  bench.cpp
  bench_devices.cpp
  bench_schedulers.cpp
  call_checker.cpp
  checkpoint_operation.cpp
  device_set.cpp
  main.cpp
  model.cpp
  outputs.cpp
  problem.cpp
  progress.cpp
  run.cpp
  selftest.cpp
  selftest_portable.cpp
  selftest_quantized.cpp
  selftest_strategies.cpp
  simulate.cpp
  strategy_blocks.cpp study.cpp
  table.cpp
  trace.cpp
  tune.cpp
)
target_link_libraries(tilepipe_cli PRIVATE tilepipe_checkpoint tilepipe_sim tilepipe_internal CLI11::CLI11)
if(TILEPIPE_HAS_CUDA)
  target_link_libraries(tilepipe_cli PRIVATE tilepipe_studies CUDA::toolkit)
endif()
# The library does the work, and CLI11 and JSON take long to optimise.
target_compile_options(tilepipe_cli PRIVATE $<$<CONFIG:Release>:-O1>)
set_target_properties(tilepipe_cli PROPERTIES OUTPUT_NAME tilepipe
                                              INSTALL_RPATH "$ORIGIN/../${CMAKE_INSTALL_LIBDIR}")
install(TARGETS tilepipe_cli)
