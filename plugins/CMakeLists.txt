# The bundled plugins include their backends as "backends/<name>/...".
include_directories(${PROJECT_SOURCE_DIR})

# The templates are standalone projects for outside authors.
cohort_add_folders(template template_c)

# This target builds everything that libcohort may load or start at run time.
add_custom_target(cohort_plugins)
foreach(part shm gloo mpi horovod nccl opencl cuda_module launch_stub)
  if(TARGET cohort_${part})
    add_dependencies(cohort_plugins cohort_${part})
  endif()
endforeach()
