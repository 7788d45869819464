add_executable(launch_probe probe.cpp)
target_link_libraries(launch_probe PRIVATE cohort::core cohort_internal)

cohort_add_test(launch_test
  cluster_test.cpp detect_test.cpp jobs.cpp join_test.cpp launchers_test.cpp recorded_test.cpp
  run_test.cpp torchrun_flags_test.cpp typed_test.cpp)
target_link_libraries(launch_test PRIVATE nlohmann_json::nlohmann_json)
add_dependencies(launch_test launch_probe fault_job cohort_cli)

# The mpi and horovod plugins once more, built for MPICH, in lib/mpich.
find_package(PkgConfig QUIET)
if(PkgConfig_FOUND AND COHORT_HAS_MPI)
  pkg_check_modules(MPICH QUIET IMPORTED_TARGET mpich)
  find_program(MPICH_MPIEXEC mpiexec.mpich)
endif()
if(COHORT_HAS_MPI AND MPICH_FOUND AND MPICH_MPIEXEC)
  get_target_property(sources cohort_mpi_model SOURCES)
  add_library(mpich_model OBJECT ${sources})
  target_link_libraries(mpich_model PUBLIC cohort::headers PkgConfig::MPICH ${CMAKE_DL_LIBS})
  target_include_directories(mpich_model PUBLIC ${PROJECT_SOURCE_DIR})
  target_compile_definitions(mpich_model PUBLIC MPICH_SKIP_MPICXX COHORT_MPIEXEC="${MPICH_MPIEXEC}")
  foreach(name IN ITEMS mpi horovod)
    cohort_add_backend(${name}_mpich ${PROJECT_SOURCE_DIR}/plugins/mpi/${name}_plugin.cpp)
    target_link_libraries(cohort_${name}_mpich PRIVATE mpich_model)
    set_target_properties(cohort_${name}_mpich PROPERTIES
      OUTPUT_NAME cohort_${name} LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/mpich)
    add_dependencies(launch_test cohort_${name}_mpich)
  endforeach()
endif()
