target_sources(cohort_internal PRIVATE
  cgroup.cpp environment.cpp fd.cpp log.cpp memory.cpp output_file.cpp system.cpp text.cpp
  threads.cpp)
