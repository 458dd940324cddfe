tilepipe_add_part(runtime executor.cpp misses.cpp tuning_cache.cpp tuning_entry.cpp)
