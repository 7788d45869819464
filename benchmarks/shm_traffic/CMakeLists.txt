if(NOT COHORT_HAS_SHM)
  return()
endif()
# It has its own copy of the backend, which reports its accesses.
file(GLOB backend CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/backends/shm/*.cpp)
add_executable(shm_traffic shm_traffic.cpp ${backend})
target_compile_definitions(shm_traffic PRIVATE COHORT_SHM_COUNTS_ACCESSES)
target_include_directories(shm_traffic PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(shm_traffic PRIVATE cohort::core)
target_compile_options(shm_traffic PRIVATE -O0)

if(COHORT_BUILD_TESTS)
  add_test(NAME ShmTraffic.ARanksShareDoesNotGrowWithTheRanks COMMAND shm_traffic --check 16 48)
  set_tests_properties(ShmTraffic.ARanksShareDoesNotGrowWithTheRanks PROPERTIES
    TIMEOUT 180 LABELS backends)
endif()
