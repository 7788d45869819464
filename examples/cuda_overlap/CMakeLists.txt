if(NOT COHORT_HAS_CUDA)
  return()
endif()
include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  return()
endif()

# The driver compiles this PTX for any GPU from Turing on.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES 75-virtual)
endif()
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12)
  return()
endif()

# CMake learned nvcc's flag for C++20 only in 3.25.2.
set(CMAKE_CUDA_STANDARD 20)
if(CMAKE_VERSION VERSION_LESS 3.25.2)
  set(CMAKE_CUDA_STANDARD 17)
  set(CMAKE_CUDA17_STANDARD_COMPILE_OPTION -std=c++20)
endif()
set(CMAKE_CUDA_EXTENSIONS OFF)

add_executable(cuda_overlap overlap.cu)
target_link_libraries(cuda_overlap PRIVATE cohort::core)
set_target_properties(cuda_overlap PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
