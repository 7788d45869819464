include(${PROJECT_SOURCE_DIR}/cmake/Torch.cmake)

if(COHORT_HAS_TORCH)
  add_executable(gpt2 arguments.cpp main.cpp)
  # The arithmetic is inside libtorch, so this is built for compile time.
  target_compile_options(gpt2 PRIVATE -O0)
  target_link_libraries(gpt2 PRIVATE cohort::core cohort_libtorch nlohmann_json::nlohmann_json)
endif()
