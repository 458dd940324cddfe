# All of these are header-only, so the installed library depends on none of them.
find_package(Threads REQUIRED)
find_package(Eigen3 REQUIRED NO_MODULE)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
target_link_libraries(
  tilepipe_settings INTERFACE Threads::Threads Eigen3::Eigen fmt::fmt-header-only
                              nlohmann_json::nlohmann_json)
