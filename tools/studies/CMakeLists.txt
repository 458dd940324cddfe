# The studies are part of the command, not of the library.
tilepipe_join_cuda_files(study_kernels arrays.cu probes.cu threads.cu memory.cu warps.cu
                         window.cu ladder.cu fusion.cu)

add_library(tilepipe_studies STATIC ${study_kernels} baselines.cpp counters.cpp findings.cpp lab.cpp
                                    link.cpp machine.cpp $<TARGET_OBJECTS:tilepipe_spilling_study>)
# Like the library, the command then starts without a driver or cuBLAS.
target_link_libraries(tilepipe_studies PRIVATE tilepipe_internal tilepipe_sim CUDA::cudart_static)
target_compile_options(tilepipe_studies PRIVATE $<$<AND:$<CONFIG:Release>,$<COMPILE_LANGUAGE:CXX>>:-O1>)

# It leaves out tilepipe_settings, which makes spills errors: this kernel is there to show one.
add_library(tilepipe_spilling_study OBJECT ladder/spilling.cu)

foreach(target tilepipe_studies tilepipe_spilling_study)
  target_include_directories(${target} PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  # One pass of the compiler: other GPUs from sm_80 on compile the PTX when they first use it.
  target_compile_options(
    ${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--generate-code=arch=compute_80,code=[sm_90,compute_80]>")
endforeach()
