tilepipe_add_part(api activation_gradient.cpp operations.cpp)
