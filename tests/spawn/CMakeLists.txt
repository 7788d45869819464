cohort_add_job(supervised_job supervised_job.cpp)

cohort_add_test(spawn_test
  binding_test.cpp descriptors_test.cpp signals_test.cpp spawn_test.cpp supervision_test.cpp
  terminal.cpp)
add_dependencies(spawn_test cohort_cli fault_job launch_probe supervised_job)

find_package(OpenBLAS CONFIG QUIET)
if(OpenBLAS_FOUND AND NOT COHORT_SANITIZE)
  cohort_add_job(openblas_job openblas_job.cpp)
  target_include_directories(openblas_job SYSTEM PRIVATE ${OpenBLAS_INCLUDE_DIRS})
  target_link_libraries(openblas_job PRIVATE ${OpenBLAS_LIBRARIES})
  add_dependencies(spawn_test openblas_job)
endif()
