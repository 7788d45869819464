# best_mpi.py builds this program once for each MPI. This target only keeps it compiling.
if(NOT COHORT_HAS_MPI)
  return()
endif()
set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI REQUIRED QUIET COMPONENTS CXX)
add_executable(versus_mpi versus_mpi.cpp)
target_link_libraries(versus_mpi PRIVATE cohort::core MPI::MPI_CXX)
target_compile_options(versus_mpi PRIVATE -O0)
