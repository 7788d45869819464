target_sources(cohort_internal PRIVATE
  hostlist.cpp init_method.cpp interfaces.cpp launch.cpp noticeboard.cpp rendezvous.cpp)
