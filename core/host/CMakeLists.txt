target_sources(cohort_core PRIVATE
  data_movement.cpp envelope.cpp host_executor.cpp owner_reduction.cpp signature_check.cpp transfer.cpp)
