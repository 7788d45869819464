target_sources(cohort_internal PRIVATE
  client.cpp closings.cpp deadlock.cpp doorbells.cpp epochs.cpp greeting.cpp handshake.cpp hub.cpp
  inquiries.cpp messages.cpp report.cpp roster.cpp server.cpp store_client.cpp supervisor_link.cpp)
