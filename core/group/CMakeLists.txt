target_sources(cohort_core PRIVATE
  access.cpp batches.cpp call_queue.cpp compound_calls.cpp group.cpp inbox.cpp job.cpp
  pending_call.cpp polled_transfer.cpp standby.cpp subgroups.cpp tagged.cpp transfer_poller.cpp)
target_sources(cohort_internal PRIVATE budget.cpp)
