target_sources(cohort_internal PRIVATE negotiator.cpp)
target_sources(cohort_core PRIVATE
  adasum.cpp batch.cpp compression.cpp coordinator.cpp scheduler.cpp gradient_sync.cpp job.cpp
  one_rank.cpp replicas.cpp sampler.cpp)
target_sources(cohort_core PRIVATE tensor_calls.cpp)
