tilepipe_add_part(core chain.cpp experts.cpp groups.cpp layer.cpp
                  names.cpp number_format.cpp quantization.cpp quantized_weight.cpp shape.cpp
                  view.cpp)
