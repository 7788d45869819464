# These run for every named operation, so they keep the build type's optimisation.
add_library(cohort_negotiation OBJECT negotiator.cpp pending_tensors.cpp)
target_include_directories(cohort_negotiation PRIVATE ..)
target_link_libraries(cohort_negotiation PRIVATE cohort_headers fmt::fmt)
target_sources(cohort_internal PRIVATE $<TARGET_OBJECTS:cohort_negotiation>)

target_sources(cohort_core PRIVATE
  background_writer.cpp backup.cpp batch.cpp checkpoint_manager.cpp coordinator.cpp elastic.cpp
  exchange_setup.cpp gradient_math.cpp gradient_sync.cpp grid.cpp joining.cpp load.cpp logger.cpp
  one_rank.cpp replicas.cpp sampler.cpp save.cpp scheduler.cpp shard_calls.cpp shuffle.cpp silence.cpp
  tensor_calls.cpp tracked_state.cpp)
