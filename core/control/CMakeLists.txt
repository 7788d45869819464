target_sources(cohort_internal PRIVATE
  client.cpp deadlock.cpp hub.cpp messages.cpp report.cpp server.cpp store.cpp)
target_include_directories(cohort_internal SYSTEM PRIVATE ${ASIO_INCLUDE_DIR})
target_sources(cohort_internal PRIVATE epochs.cpp supervisor_link.cpp)
