# Compiles less, for checking the source where no kernel can run. Do not install the result.

# Each has a BF16 twin from the same source, which still shows warnings and spills.
if(TARGET tilepipe_hopper_kernels)
  target_compile_definitions(tilepipe_hopper_kernels PRIVATE TILEPIPE_NO_FP16_KERNELS)
endif()

# These spend longer in the optimiser than they would gain from it.
foreach(target tilepipe_cli tilepipe_studies cli_test checkpoint_test plan_test sim_test tune_test
               parallel_test other_gpus_test)
  if(TARGET ${target})
    target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O0>)
  endif()
endforeach()
