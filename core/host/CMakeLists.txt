target_sources(cohort_core PRIVATE
  data_movement.cpp envelope.cpp host_executor.cpp signature_check.cpp transfer.cpp)
