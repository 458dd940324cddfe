tilepipe_add_part(plan bound_chain.cpp machine.cpp missed_deadline.cpp plan.cpp plan_json.cpp
                  planner.cpp schedule.cpp)
