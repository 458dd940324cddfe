tilepipe_add_part(cpu backend.cpp tile.cpp)
