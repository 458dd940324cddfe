# These also serve GPUs other than Hopper.
tilepipe_join_cuda_files(small_kernels copy.cu exchange.cu measuring.cu pointwise.cu quantize.cu
                         quantize_four_bit.cu route.cu router.cu)
tilepipe_add_part(portable_kernels ${small_kernels})
tilepipe_compile_for_every_gpu(tilepipe_portable_kernels)

# hopper/variants.cuh lists the kernels. Each shard takes some, and parses all the headers again.
set(shards 0 1 2 3)
list(LENGTH shards shard_count)
foreach(shard ${shards})
  configure_file(hopper/shard.cu.in shard_${shard}.cu @ONLY)
  list(APPEND shard_files ${CMAKE_CURRENT_BINARY_DIR}/shard_${shard}.cu)
endforeach()
# Experts take only BF16.
set(dtypes BFloat16 BFloat16 Float16)
set(with_experts true false false)
foreach(dtype experts IN ZIP_LISTS dtypes with_experts)
  foreach(four_bits true false)
    foreach(sums true false)
      set(file decode_${dtype}_${experts}_${four_bits}_${sums}.cu)
      configure_file(decode/kind.cu.in ${file} @ONLY)
      list(APPEND decode_files ${CMAKE_CURRENT_BINARY_DIR}/${file})
    endforeach()
  endforeach()
endforeach()
tilepipe_add_part(hopper_kernels ${shard_files} ${decode_files} gemv/kernel.cu)
target_compile_options(tilepipe_hopper_kernels PRIVATE --generate-code=arch=compute_90a,code=sm_90a)

# One PTX serves several GPUs, so that only ptxas runs for each. A GPU that matches none of them
# compiles the newest PTX that it can take.
tilepipe_add_part(portable_chain portable/kernel.cu)
target_compile_options(
  tilepipe_portable_chain
  PRIVATE "--generate-code=arch=compute_80,code=[sm_80,sm_89,compute_80]"
          --generate-code=arch=compute_90,code=sm_90
          "--generate-code=arch=compute_100,code=[sm_100a,sm_120a,compute_100]")
