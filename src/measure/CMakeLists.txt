tilepipe_add_part(measure harness.cpp operands.cpp operation.cpp random_block.cpp reference.cpp
                  timeline.cpp timing.cpp trace.cpp trace_events.cpp tune.cpp tuner.cpp)
