if(NOT COHORT_HAS_MPI)
  return()
endif()
set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI REQUIRED QUIET COMPONENTS CXX)

add_executable(mpi_threads_job call_monitor.cpp threads_job.cpp)
target_link_libraries(mpi_threads_job PRIVATE cohort::core MPI::MPI_CXX)
set_target_properties(mpi_threads_job PROPERTIES ENABLE_EXPORTS ON)

add_library(serialized_mpi MODULE serialized_mpi.cpp)
target_link_libraries(serialized_mpi PRIVATE MPI::MPI_CXX)
set_target_properties(serialized_mpi PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

cohort_add_test(mpi_test mpi_test.cpp)
add_dependencies(mpi_test mpi_threads_job serialized_mpi cohort_cli cohort_plugins)
target_compile_definitions(mpi_test PRIVATE MPIEXEC="${MPIEXEC_EXECUTABLE}")
