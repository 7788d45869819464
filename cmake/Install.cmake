# Installation and packaging. Nothing installed holds the prefix, so the tree can be moved.
# Each component is one Debian package.
include(CMakePackageConfigHelpers)

set(cmake_folder ${CMAKE_INSTALL_LIBDIR}/cmake/cohort)
set(generated ${PROJECT_BINARY_DIR}/generated)

# Installs those of the targets that were built. libcohort looks for all of them beside itself.
function(cohort_install_beside_core component)
  foreach(target IN LISTS ARGN)
    if(TARGET ${target})
      set_target_properties(${target} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
      install(TARGETS ${target} DESTINATION ${CMAKE_INSTALL_LIBDIR} COMPONENT ${component})
      # A parent project that builds only its own program must still find the backends.
      if(NOT PROJECT_IS_TOP_LEVEL)
        add_dependencies(cohort_core ${target})
      endif()
      set(components ${components} ${component})
    endif()
  endforeach()
  set(components ${components} PARENT_SCOPE)
endfunction()

set(components core dev)
cohort_install_beside_core(core cohort_shm cohort_launch_stub)
cohort_install_beside_core(gloo cohort_gloo)
cohort_install_beside_core(mpi cohort_mpi cohort_horovod)
cohort_install_beside_core(nccl cohort_nccl cohort_cuda_module)
cohort_install_beside_core(opencl cohort_opencl)
list(REMOVE_DUPLICATES components)

set_target_properties(cohort_core PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS cohort_core cohort_headers EXPORT cohort
  LIBRARY COMPONENT core NAMELINK_COMPONENT dev)
if(TARGET cohort_cli)
  file(RELATIVE_PATH to_libraries ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
  set_target_properties(cohort_cli PROPERTIES
    INSTALL_RPATH $ORIGIN/${to_libraries} INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS cohort_cli COMPONENT core)
endif()
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DATADIR}/doc/cohort RENAME copyright
  COMPONENT core)

install(DIRECTORY include/cohort TYPE INCLUDE COMPONENT dev)
install(DIRECTORY plugins/template plugins/template_c DESTINATION ${CMAKE_INSTALL_DATADIR}/cohort
  COMPONENT dev PATTERN build EXCLUDE)

install(EXPORT cohort NAMESPACE cohort:: FILE cohortTargets.cmake DESTINATION ${cmake_folder}
  COMPONENT dev)
write_basic_package_version_file(${generated}/cohortConfigVersion.cmake
  COMPATIBILITY SameMajorVersion)
install(FILES cmake/cohortConfig.cmake ${generated}/cohortConfigVersion.cmake
  cmake/CohortPlugin.cmake cmake/plugin.map DESTINATION ${cmake_folder} COMPONENT dev)

file(RELATIVE_PATH to_headers ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/cohort.pc.in ${generated}/cohort.pc @ONLY)
install(FILES ${generated}/cohort.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig COMPONENT dev)

if(PROJECT_IS_TOP_LEVEL)
  include(cmake/Packages.cmake)
endif()
