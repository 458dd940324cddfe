tilepipe_add_part(cpu backend.cpp combine.cpp row_norm.cpp exchange.cpp quantize.cpp
                  shared_memory.cpp tile.cpp token_row.cpp)
