cohort_part(shm TRUE "built in")
if(COHORT_HAS_SHM)
  set(sources borrowing.cpp channel.cpp collectives.cpp copy_methods.cpp copying.cpp loans.cpp
              movements.cpp reductions.cpp segment.cpp shm_model.cpp)
  list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/backends/shm/)
  cohort_add_backend(shm plugin.cpp ${sources})
endif()
