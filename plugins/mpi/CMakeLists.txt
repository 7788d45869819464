# FindMPI takes the first mpiexec on PATH, even if the compiler that it is given is another MPI's.
if(MPI_CXX_COMPILER AND NOT MPIEXEC_EXECUTABLE)
  find_program(wrapper ${MPI_CXX_COMPILER} NO_CACHE)
  cmake_path(GET wrapper PARENT_PATH folder)
  cmake_path(GET wrapper EXTENSION suffix)
  find_program(MPIEXEC_EXECUTABLE NAMES mpiexec${suffix} mpiexec PATHS ${folder} NO_DEFAULT_PATH)
endif()

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI QUIET COMPONENTS CXX)
# MPICH and Intel MPI have one mpi.h for two ABIs, and FindMPI loses the macro that chooses.
if("mpi_abi" IN_LIST MPI_CXX_LIB_NAMES AND NOT "MPI_ABI" IN_LIST MPI_CXX_COMPILE_DEFINITIONS)
  set_property(CACHE MPI_CXX_COMPILE_DEFINITIONS APPEND PROPERTY VALUE MPI_ABI)
  find_package(MPI QUIET COMPONENTS CXX)
endif()
if(MPI_FOUND)
  set(detail "MPI ${MPI_CXX_VERSION} from ${MPI_CXX_COMPILER}, and horovod with it")
else()
  set(detail "an MPI library (libopenmpi-dev)")
endif()
cohort_part(mpi "${MPI_FOUND}" "${detail}")
if(NOT COHORT_HAS_MPI)
  return()
endif()

set(from ${PROJECT_SOURCE_DIR}/backends/mpi)
add_library(cohort_mpi_model OBJECT
  ${from}/exit_barrier.cpp ${from}/launcher_check.cpp ${from}/mpi_model.cpp ${from}/mpiexec.cpp
  ${from}/requests.cpp ${from}/runtime.cpp)
target_link_libraries(cohort_mpi_model PUBLIC cohort::headers MPI::MPI_CXX ${CMAKE_DL_LIBS})
list(JOIN MPI_CXX_LIBRARIES ":" libraries)
target_compile_definitions(cohort_mpi_model PRIVATE
  COHORT_MPIEXEC="${MPIEXEC_EXECUTABLE}" COHORT_MPI_LIBRARIES="${libraries}")

foreach(name mpi horovod)
  cohort_add_backend(${name} ${name}_plugin.cpp)
  target_link_libraries(cohort_${name} PRIVATE cohort_mpi_model)
endforeach()
