# `cpack` in the build folder makes one .deb for each of Install.cmake's components.
set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "The cohort project" CACHE STRING "The Maintainer field of the packages")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Distributed training for C++")
set(CPACK_STRIP_FILES ON)
set(CPACK_COMPONENTS_ALL ${components})
set(CPACK_DEB_COMPONENT_INSTALL ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION libs)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_ENABLE_COMPONENT_DEPENDS ON)
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS
  OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)

set(CPACK_DEBIAN_CORE_PACKAGE_NAME cohort)
set(CPACK_DEBIAN_CORE_DESCRIPTION "The library, the shm backend and the cohort command.")
set(CPACK_DEBIAN_DEV_DESCRIPTION "Headers, CMake and pkg-config files, and the backend templates.")
set(CPACK_DEBIAN_DEV_PACKAGE_SECTION libdevel)
set(CPACK_DEBIAN_GLOO_DESCRIPTION "The gloo backend.")
set(CPACK_DEBIAN_MPI_DESCRIPTION "The mpi and horovod backends.")
set(CPACK_DEBIAN_MPI_PACKAGE_RECOMMENDS openmpi-bin)
set(CPACK_DEBIAN_NCCL_DESCRIPTION "The nccl backend and GPU memory. Needs CUDA and NCCL.")
# CUDA and NCCL often come from outside the package manager, under names that vary.
set(CPACK_DEBIAN_NCCL_PACKAGE_SHLIBDEPS OFF)
foreach(component DEV GLOO MPI NCCL)
  set(CPACK_COMPONENT_${component}_DEPENDS core)
endforeach()

include(CPack)
