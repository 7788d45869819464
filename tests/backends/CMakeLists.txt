cohort_add_test(backends_test conformance_test.cpp gloo_test.cpp shm_test.cpp)
add_dependencies(backends_test cohort_cli cohort_template)

# The plugin does not export its parts, so the test has a copy of some.
target_sources(backends_test PRIVATE shm_copying_test.cpp shm_loans_test.cpp shm_protocol_test.cpp)
foreach(part channel copy_methods copying loans)
  target_sources(backends_test PRIVATE ${PROJECT_SOURCE_DIR}/backends/shm/${part}.cpp)
endforeach()
target_include_directories(backends_test PRIVATE ${PROJECT_SOURCE_DIR})

if(COHORT_HAS_MPI)
  cohort_add_job(mpi_threads_job mpi/call_monitor.cpp mpi/threads_job.cpp)
  target_link_libraries(mpi_threads_job PRIVATE MPI::MPI_CXX)
  set_target_properties(mpi_threads_job PROPERTIES ENABLE_EXPORTS ON)

  add_library(serialized_mpi MODULE mpi/serialized_mpi.cpp)
  target_link_libraries(serialized_mpi PRIVATE MPI::MPI_CXX)
  set_target_properties(serialized_mpi PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

  target_sources(backends_test PRIVATE mpi/mpi_test.cpp)
  target_compile_definitions(backends_test PRIVATE MPIEXEC="${MPIEXEC_EXECUTABLE}")
  add_dependencies(backends_test mpi_threads_job serialized_mpi)
endif()
