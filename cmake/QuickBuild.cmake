# Compiles less, for checking the source where no kernel can run. Do not install the result.

# Leaves out the Hopper kernels that have a twin from the same source: those for FP16, and the two
# that are an instrumented kernel without its probes.
if(TARGET tilepipe_hopper_kernels)
  target_compile_definitions(tilepipe_hopper_kernels PRIVATE TILEPIPE_QUICK_BUILD)
endif()

# tilepipe_compile_for_every_gpu() also leaves out Blackwell's copies of the small kernels.

# These spend longer in the optimiser than they would gain from it.
foreach(target tilepipe_api tilepipe_checkpoint tilepipe_cli tilepipe_cuda tilepipe_parallel
               tilepipe_protocol tilepipe_python tilepipe_studies checkpoint_test cli_test
               other_gpus_test parallel_test sim_test tune_test)
  if(TARGET ${target})
    target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O0>)
  endif()
endforeach()
