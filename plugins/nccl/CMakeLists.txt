list(APPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/cmake)
find_package(NCCL 2.18 QUIET)
if(NCCL_FOUND)
  cohort_part(nccl ON "NCCL ${NCCL_VERSION} with CUDA ${CUDAToolkit_VERSION}")
else()
  cohort_part(nccl OFF "the CUDA Toolkit and NCCL 2.18 or later")
endif()
if(NOT COHORT_HAS_NCCL)
  return()
endif()

# libnccl is linked by its soname, so a copy that the process has already loaded is the one used.
set(backend family.cpp memory.cpp nccl_model.cpp operations.cpp placement.cpp probe.cpp settings.cpp
  teardown.cpp)
list(TRANSFORM backend PREPEND ${PROJECT_SOURCE_DIR}/backends/nccl/)
cohort_add_backend(nccl plugin.cpp ${backend})
target_link_libraries(cohort_nccl PRIVATE NCCL::nccl ${CMAKE_DL_LIBS})
set_target_properties(cohort_nccl PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
