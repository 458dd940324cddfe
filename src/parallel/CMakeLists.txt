tilepipe_add_part(parallel autotune.cpp block.cpp bound_call.cpp build.cpp call.cpp capabilities.cpp
                  ipc_memory.cpp mesh.cpp peer_group.cpp rank_memory.cpp ranks.cpp spread_experts.cpp
                  summed_layer.cpp survey.cpp weights.cpp)
