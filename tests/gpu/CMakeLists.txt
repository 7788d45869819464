if(NOT COHORT_HAS_NCCL OR NOT COHORT_HAS_CUDA)
  return()
endif()

cohort_add_test(gpu_test device_rows_test.cpp script_test.cpp)
add_dependencies(gpu_test cohort_cli cohort_cuda_module gpu_scenarios own_nccl_host
  standin_cuda standin_nccl standin_nvidia-ml)
foreach(target cuda_overlap enqueue_cost versus_nccl)
  if(TARGET ${target})
    add_dependencies(gpu_test ${target})
  endif()
endforeach()

# They are apart from the other test plugins, which tests list without the stand-in.
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-plugins/nccl)
foreach(name no_abort idle_abort misaligned unbatched)
  cohort_add_backend(nccl_${name} nccl_variant.c)
  target_compile_definitions(cohort_nccl_${name} PRIVATE
    NAME="nccl_${name}" NCCL_PLUGIN="$<TARGET_FILE:cohort_nccl>")
  target_link_libraries(cohort_nccl_${name} PRIVATE ${CMAKE_DL_LIBS})
  add_dependencies(gpu_test cohort_nccl_${name})
endforeach()
