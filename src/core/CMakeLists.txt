tilepipe_add_part(core chain.cpp names.cpp number_format.cpp shape.cpp staging.cpp view.cpp)
