# scripts/check-compatibility builds these programs through release/CMakeLists.txt. The target here
# is never built; it gives clang-tidy their flags.
include(${PROJECT_SOURCE_DIR}/cmake/Torch.cmake)
if(COHORT_HAS_TORCH)
  add_library(compat_programs OBJECT EXCLUDE_FROM_ALL sampler_order.cpp sampler_position.cpp)
  target_link_libraries(compat_programs PRIVATE cohort::headers cohort_libtorch)
  set_target_properties(compat_programs PROPERTIES UNITY_BUILD OFF)
endif()
