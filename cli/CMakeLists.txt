# The library is named cohort too, so the target is not.
add_executable(cohort_cli main.cpp spelling.cpp)
set_target_properties(cohort_cli PROPERTIES OUTPUT_NAME cohort)
target_include_directories(cohort_cli PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(cohort_cli PRIVATE
  cohort::core cohort_internal CLI11::CLI11 nlohmann_json::nlohmann_json)
cohort_optimise_lightly(cohort_cli)

# Each folder adds its sources to cohort_cli.
cohort_add_folders()
