# These run for every named operation, so they keep the build type's optimisation.
add_library(cohort_negotiation OBJECT negotiator.cpp pending_tensors.cpp)
target_include_directories(cohort_negotiation PRIVATE ..)
target_link_libraries(cohort_negotiation PRIVATE cohort_headers fmt::fmt)
target_sources(cohort_internal PRIVATE $<TARGET_OBJECTS:cohort_negotiation>)

target_sources(cohort_core PRIVATE
  backup.cpp batch.cpp coordinator.cpp elastic.cpp exchange_setup.cpp gradient_math.cpp
  gradient_sync.cpp joining.cpp tracked_state.cpp
  one_rank.cpp replicas.cpp sampler.cpp scheduler.cpp shuffle.cpp silence.cpp tensor_calls.cpp)
