find_path(HIGHWAY_INCLUDE_DIR hwy/highway.h REQUIRED)

add_library(cohort_kernels OBJECT kernels.cpp)
target_include_directories(cohort_kernels PRIVATE ..)
target_include_directories(cohort_kernels SYSTEM PRIVATE ${HIGHWAY_INCLUDE_DIR})
target_link_libraries(cohort_kernels PRIVATE cohort_headers)
# A fused multiply-add would round differently from one instruction set to the next.
target_compile_options(cohort_kernels PRIVATE -ffp-contract=off)
# Unoptimised, these would make a debug build a hundred times slower.
target_compile_options(cohort_kernels PRIVATE $<$<CONFIG:Debug>:-O1>)
target_sources(cohort_internal PRIVATE $<TARGET_OBJECTS:cohort_kernels>)
