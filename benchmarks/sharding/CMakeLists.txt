include(${PROJECT_SOURCE_DIR}/cmake/Torch.cmake)

add_executable(bench_checkpoint checkpoint.cpp)
target_link_libraries(bench_checkpoint PRIVATE cohort::core)

if(COHORT_HAS_TORCH)
  # libtorch's headers take minutes to compile with optimisation, so this is built on request.
  add_executable(bench_shard_optim EXCLUDE_FROM_ALL shard_optim.cpp)
  target_link_libraries(bench_shard_optim PRIVATE cohort::core cohort_libtorch)
endif()
