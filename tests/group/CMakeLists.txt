cohort_add_test(group_test allocate_test.cpp async_test.cpp batch_test.cpp callbacks_test.cpp
  groups_test.cpp members_test.cpp tags_test.cpp)

# libcohort does not export the queue, so the test has a copy.
target_sources(group_test PRIVATE queue_test.cpp standby_test.cpp
  ${PROJECT_SOURCE_DIR}/core/group/call_queue.cpp ${PROJECT_SOURCE_DIR}/core/group/pending_call.cpp
  ${PROJECT_SOURCE_DIR}/core/group/standby.cpp)
