target_sources(cohort_internal PRIVATE
  client.cpp deadlock.cpp epochs.cpp hub.cpp messages.cpp report.cpp server.cpp store.cpp
  supervisor_link.cpp)
