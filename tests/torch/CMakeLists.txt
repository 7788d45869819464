include(${PROJECT_SOURCE_DIR}/cmake/Torch.cmake)

if(COHORT_HAS_TORCH)
  # One source file, since libtorch's headers take most of a minute to compile.
  cohort_add_test(torch_test torch_test.cpp)
  target_link_libraries(torch_test PRIVATE cohort_libtorch)
  if(TARGET torch_cnn)
    add_dependencies(torch_test torch_cnn torch_cnn_single)
  endif()
endif()
