# These run for every named operation, so they keep the build type's optimisation.
add_library(cohort_negotiation OBJECT agenda.cpp negotiator.cpp)
target_include_directories(cohort_negotiation PRIVATE ..)
target_link_libraries(cohort_negotiation PRIVATE cohort_headers fmt::fmt)
target_sources(cohort_internal PRIVATE $<TARGET_OBJECTS:cohort_negotiation>)

target_sources(cohort_core PRIVATE
  adasum.cpp batch.cpp compression.cpp coordinator.cpp scheduler.cpp gradient_sync.cpp job_helpers.cpp
  join_order.cpp one_rank.cpp replicas.cpp sampler.cpp shuffle.cpp)
target_sources(cohort_core PRIVATE loader_passes.cpp tensor_calls.cpp)
