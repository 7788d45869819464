cohort_add_job(print_topology print_topology.cpp)
cohort_add_job(status_job status_job.cpp)

cohort_add_test(scope_test exit_test.cpp scope_test.cpp store_test.cpp topology_test.cpp)
add_dependencies(scope_test cohort_cli cohort_template cohort_template_c fault_job print_topology
  status_job)

if(COHORT_HAS_MPI)
  cohort_add_job(own_mpi_job own_mpi_job.cpp)
  target_link_libraries(own_mpi_job PRIVATE MPI::MPI_CXX)
  add_dependencies(scope_test own_mpi_job)
endif()
