target_sources(cohort_internal PRIVATE gpu.cpp)
# It needs libcohort, so it stays an object of its own, which other programs can leave out.
set_source_files_properties(gpu.cpp TARGET_DIRECTORY cohort_internal
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(cohort_internal PUBLIC ${CMAKE_DL_LIBS})
target_sources(cohort_core PRIVATE
  backlog.cpp direct.cpp gpu_work.cpp staged_executor.cpp staging_buffers.cpp staging_transport.cpp
  store_comparison.cpp stream_executor.cpp)
