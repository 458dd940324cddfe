tilepipe_add_part(parallel block.cpp bound_call.cpp build.cpp call.cpp capabilities.cpp autotune.cpp ipc_memory.cpp
                  ranks.cpp survey.cpp mesh.cpp weights.cpp)
