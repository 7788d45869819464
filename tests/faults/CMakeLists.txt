include_directories(..)

add_executable(fault_job fault_job.cpp)
target_link_libraries(fault_job PRIVATE cohort::core)

add_executable(chaos_job chaos_job.cpp)
target_link_libraries(chaos_job PRIVATE cohort::core)
target_compile_options(chaos_job PRIVATE -O2)

cohort_add_test(faults_test chaos_test.cpp faults_test.cpp jobs.cpp)
add_dependencies(faults_test fault_job chaos_job cohort_cli)

add_executable(supervised_job supervised_job.cpp)
target_link_libraries(supervised_job PRIVATE cohort::core)

cohort_add_test(supervision_test descriptors_test.cpp jobs.cpp supervision_test.cpp terminal.cpp)
add_dependencies(supervision_test supervised_job cohort_cli)

foreach(name IN ITEMS deadlock status)
  add_executable(${name}_job ${name}_job.cpp)
  target_link_libraries(${name}_job PRIVATE cohort::core)
  add_dependencies(faults_test ${name}_job)
endforeach()
target_sources(faults_test PRIVATE deadlock_test.cpp limits_test.cpp network_test.cpp status_test.cpp)

cohort_add_test(soak_test SLOTS 3 soak_test.cpp)

if(TARGET restart)
  target_sources(faults_test PRIVATE restart_test.cpp)
  add_dependencies(faults_test restart)
endif()
