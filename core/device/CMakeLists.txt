target_sources(cohort_internal PRIVATE gpu.cpp)
target_link_libraries(cohort_internal PUBLIC ${CMAKE_DL_LIBS})
target_sources(cohort_core PRIVATE
  agreement.cpp backlog.cpp device_calls.cpp direct.cpp staging.cpp)
