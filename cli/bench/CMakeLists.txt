# The loops that are timed keep the build type's optimisation.
add_library(cohort_measure OBJECT measure.cpp)
target_include_directories(cohort_measure PRIVATE ..)
target_link_libraries(cohort_measure PRIVATE cohort::core cohort_internal)

target_sources(cohort_cli PRIVATE bench.cpp)
target_link_libraries(cohort_cli PRIVATE cohort_measure)
