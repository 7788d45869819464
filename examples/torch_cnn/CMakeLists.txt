include(${PROJECT_SOURCE_DIR}/cmake/Torch.cmake)
find_package(ZLIB QUIET)

if(COHORT_HAS_TORCH AND ZLIB_FOUND)
  # The arithmetic is inside libtorch, so these are built for compile time.
  add_compile_options(-O0)
  add_executable(torch_cnn_single single.cpp)
  target_link_libraries(torch_cnn_single PRIVATE fashion_mnist_data cohort_libtorch)
  add_executable(torch_cnn distributed.cpp)
  target_link_libraries(torch_cnn PRIVATE cohort::core fashion_mnist_data cohort_libtorch)
endif()
