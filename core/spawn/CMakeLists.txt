target_sources(cohort_internal PRIVATE
  binding.cpp descendants.cpp elastic_policy.cpp stub_message.cpp supervisor.cpp
  supervisor_signals.cpp worker_process.cpp)
target_sources(cohort_core PRIVATE mpi_launcher.cpp spawn.cpp)

# The library looks for this program in its own folder.
add_executable(cohort_launch_stub launch_stub.cpp)
target_link_libraries(cohort_launch_stub PRIVATE cohort_internal)
set_target_properties(cohort_launch_stub PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY})
