# For checks without a GPU: these spend longer in the optimiser than they would gain from it.
foreach(target tilepipe_api tilepipe_backend tilepipe_program tilepipe_checkpoint tilepipe_cli tilepipe_cuda tilepipe_parallel
               tilepipe_protocol tilepipe_python tilepipe_studies checkpoint_test cli_test
               other_gpus_test parallel_test sim_test measure_test)
  if(TARGET ${target})
    target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O0>)
  endif()
endforeach()
