tilepipe_add_part(cpu actions.cpp backend.cpp decode.cpp exchange.cpp gemv.cpp quantize.cpp queues.cpp
                  router.cpp rows.cpp shared_memory.cpp tile.cpp widen.cpp workers.cpp)
