tilepipe_add_part(core chain.cpp chain_parts.cpp expert_staging.cpp experts.cpp groups.cpp
                  names.cpp number_format.cpp quantization.cpp quantized_weight.cpp shape.cpp
                  staging.cpp view.cpp)
