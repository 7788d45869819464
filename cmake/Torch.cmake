# Finds libtorch for the examples and tests of <cohort/torch.hpp>, as the target cohort_libtorch.
include_guard(GLOBAL)

# Torch's own package is not used: it needs protobuf's and MKL's as well, and changes the flags and
# search paths of the project that loads it.
find_library(COHORT_TORCH_LIBRARY torch HINTS $ENV{COHORT_TEST_TORCH_PREFIX}/lib)
set(torch_found OFF)
if(COHORT_TORCH_LIBRARY)
  cmake_path(GET COHORT_TORCH_LIBRARY PARENT_PATH torch_folder)
  find_path(COHORT_TORCH_INCLUDE_DIR torch/csrc/api/include/torch/torch.h
    HINTS ${torch_folder}/../include)
  if(COHORT_TORCH_INCLUDE_DIR)
    set(torch_found ON)
  endif()
endif()
cohort_part(torch ${torch_found} "libtorch, for the adapter's example and tests")

if(COHORT_HAS_TORCH)
  add_library(cohort_libtorch INTERFACE IMPORTED GLOBAL)
  target_include_directories(cohort_libtorch INTERFACE
    ${COHORT_TORCH_INCLUDE_DIR} ${COHORT_TORCH_INCLUDE_DIR}/torch/csrc/api/include)
  # libtorch's folder may hold its own zlib and a newer C++ runtime, which are to win at run time.
  # As flags, the libraries do not make CMake warn about that.
  set(torch_libraries libtorch.so libtorch_cpu.so libc10.so)
  list(TRANSFORM torch_libraries PREPEND -Wl,${torch_folder}/)
  target_link_libraries(cohort_libtorch INTERFACE
    ${torch_libraries} -Wl,-rpath,${torch_folder} -Wl,--allow-shlib-undefined)
endif()
