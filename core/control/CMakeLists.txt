target_sources(cohort_internal PRIVATE
  client.cpp deadlock.cpp epochs.cpp failure_latch.cpp hub.cpp messages.cpp report.cpp server.cpp
  store.cpp store_client.cpp supervisor_link.cpp)
