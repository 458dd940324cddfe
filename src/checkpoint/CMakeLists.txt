tilepipe_add_part(checkpoint output_file.cpp)
