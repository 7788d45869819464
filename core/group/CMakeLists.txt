target_sources(cohort_core PRIVATE
  access.cpp allocation.cpp call_queue.cpp group.cpp job.cpp pending_call.cpp values.cpp)
target_sources(cohort_internal PRIVATE budget.cpp)
