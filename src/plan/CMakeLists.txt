tilepipe_add_part(plan bound_chain.cpp decode_planner.cpp decode_schedule.cpp gemv.cpp machine.cpp
                  missed_deadline.cpp plan.cpp
                  plan_json.cpp plan_space.cpp planner.cpp cost_model.cpp hopper_spec.cpp schedule.cpp
                  parallel_builder.cpp parallel_plan.cpp parallel_planner.cpp
                  portable_spec.cpp workload.cpp ragged_schedule.cpp)

# The machine files are built in, so that the library needs no data at run time.
foreach(machine h100 h200 h100-nvswitch h200-nvswitch b200-nvswitch gb200-nvl72)
  set(machine_file ${PROJECT_SOURCE_DIR}/machines/${machine}.json)
  file(READ ${machine_file} text)
  string(APPEND machine_files "{\"${machine}\", R\"json(${text})json\"},\n")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${machine_file})
endforeach()
configure_file(shipped_machines.hpp.in ${PROJECT_BINARY_DIR}/generated/plan/shipped_machines.hpp @ONLY)
target_include_directories(tilepipe_settings INTERFACE ${PROJECT_BINARY_DIR}/generated)
