target_sources(cohort_internal PRIVATE agenda.cpp negotiator.cpp)
# A test links copies of these that count their steps, so each must be an object file of its own.
set_source_files_properties(agenda.cpp negotiator.cpp TARGET_DIRECTORY cohort_internal
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_sources(cohort_core PRIVATE
  adasum.cpp batch.cpp compression.cpp coordinator.cpp scheduler.cpp gradient_sync.cpp job.cpp
  join_order.cpp one_rank.cpp replicas.cpp sampler.cpp shuffle.cpp)
target_sources(cohort_core PRIVATE loader_passes.cpp tensor_calls.cpp)
