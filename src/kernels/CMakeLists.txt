# These also serve GPUs other than Hopper.
tilepipe_join_cuda_files(small_kernels copy.cu exchange.cu measuring.cu pointwise.cu quantize.cu
                         route.cu)
tilepipe_add_part(portable_kernels ${small_kernels})
tilepipe_compile_for_every_gpu(tilepipe_portable_kernels)

tilepipe_add_part(hopper_kernels chain/bf16.cu chain/fp16.cu chain/ragged.cu chain/fp8.cu
                  chain/mxfp8.cu)
target_compile_options(tilepipe_hopper_kernels PRIVATE --generate-code=arch=compute_90a,code=sm_90a)

# One PTX serves several GPUs, so that only ptxas runs for each. A GPU that matches none of them
# compiles the newest PTX that it can take.
tilepipe_add_part(portable_chain portable/kernel.cu)
target_compile_options(
  tilepipe_portable_chain
  PRIVATE "--generate-code=arch=compute_80,code=[sm_80,sm_89,compute_80]"
          --generate-code=arch=compute_90,code=sm_90
          "--generate-code=arch=compute_100,code=[sm_100a,sm_120a,compute_100]")
