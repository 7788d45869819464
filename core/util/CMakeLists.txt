target_sources(cohort_internal PRIVATE
  environment.cpp fd.cpp log.cpp output_file.cpp system.cpp text.cpp threads.cpp)
