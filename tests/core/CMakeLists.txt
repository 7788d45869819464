cohort_add_test(core_test
  cgroup_test.cpp deadlock_test.cpp hub_test.cpp kernels_test.cpp scope_test.cpp spawn_test.cpp)

find_package(OpenBLAS CONFIG QUIET)
if(OpenBLAS_FOUND AND NOT COHORT_SANITIZE)
  add_executable(openblas_job openblas_job.cpp)
  target_include_directories(openblas_job SYSTEM PRIVATE ${OpenBLAS_INCLUDE_DIRS})
  target_link_libraries(openblas_job PRIVATE cohort::core ${OpenBLAS_LIBRARIES})
  add_dependencies(core_test openblas_job)
endif()

if(COHORT_HAS_MPI)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI REQUIRED QUIET COMPONENTS CXX)
  add_executable(own_mpi_job own_mpi_job.cpp)
  target_link_libraries(own_mpi_job PRIVATE cohort::core MPI::MPI_CXX)
  add_dependencies(core_test own_mpi_job)
endif()
