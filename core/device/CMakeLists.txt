target_sources(cohort_internal PRIVATE gpu.cpp)
target_link_libraries(cohort_internal PUBLIC ${CMAKE_DL_LIBS})
