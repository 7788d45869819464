if(NOT COHORT_HAS_NCCL OR NOT COHORT_HAS_CUDA)
  return()
endif()
find_package(CUDAToolkit REQUIRED)

# The libraries carry the real ones' names. A test that links cuda_standin gets them, and so does a
# program that has their folder on LD_LIBRARY_PATH.
function(add_standin name soversion source)
  add_library(standin_${name} SHARED ${source})
  target_include_directories(standin_${name} SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS} ${NCCL_INCLUDE_DIR})
  target_include_directories(standin_${name} PUBLIC ${PROJECT_SOURCE_DIR}/tests)
  target_compile_options(standin_${name} PRIVATE -O1)
  target_link_libraries(standin_${name} PRIVATE cohort::headers ${ARGN})
  set_target_properties(standin_${name} PROPERTIES OUTPUT_NAME ${name} SOVERSION ${soversion}
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/standin)
endfunction()

add_standin(cudart ${CUDAToolkit_VERSION_MAJOR} runtime.cpp)
target_sources(standin_cudart PRIVATE capture.cpp graphs.cpp machine.cpp memory.cpp scheduler.cpp)
target_link_options(standin_cudart PRIVATE LINKER:--default-symver)
add_standin(nccl 2 nccl/calls.cpp standin_cudart)
target_sources(standin_nccl PRIVATE nccl/buffers.cpp nccl/comm.cpp nccl/config.cpp nccl/connect.cpp
  nccl/kernels.cpp nccl/lifetime.cpp)
add_standin(cuda 1 driver.cpp standin_cudart)
add_standin(nvidia-ml 1 driver.cpp standin_cudart)

add_library(cuda_standin INTERFACE)
target_link_options(cuda_standin INTERFACE LINKER:--no-as-needed)
target_link_libraries(cuda_standin INTERFACE standin_cudart standin_nccl standin_cuda standin_nvidia-ml)

if(COHORT_HAS_MPI)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI QUIET REQUIRED COMPONENTS CXX)
  add_standin(cuda_aware_mpi 1 cuda_aware_mpi.cpp standin_cudart MPI::MPI_CXX)
endif()
