set(shared_with_the_command cuda.cpp device_runtime.cpp)
target_sources(cohort_internal PRIVATE ${shared_with_the_command})
# They need libcohort, so they stay objects of their own, which other programs can leave out.
set_source_files_properties(${shared_with_the_command} TARGET_DIRECTORY cohort_internal
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(cohort_internal PUBLIC ${CMAKE_DL_LIBS})
target_sources(cohort_core PRIVATE
  backlog.cpp comparer.cpp comparisons.cpp direct.cpp host_companion.cpp launch_order.cpp
  replay_watch.cpp staged_executor.cpp staging_buffers.cpp stream_executor.cpp stream_join.cpp
  stream_work.cpp)
