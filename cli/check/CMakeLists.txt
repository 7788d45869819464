# The cases and their expected values. The tests draw on them too.
add_library(cohort_conformance STATIC device_memory.cpp memory.cpp model.cpp trial.cpp)
target_include_directories(cohort_conformance PUBLIC ${PROJECT_SOURCE_DIR}/cli)
target_link_libraries(cohort_conformance PUBLIC cohort::core fmt::fmt PRIVATE cohort_internal)

target_sources(cohort_cli PRIVATE abort_promise.cpp batches.cpp check.cpp faults.cpp suite.cpp)
target_link_libraries(cohort_cli PRIVATE cohort_conformance)

# They go over every element of large buffers, so they are optimised in debug builds too.
target_compile_options(cohort_conformance PRIVATE $<$<CONFIG:Debug>:-O1>)
