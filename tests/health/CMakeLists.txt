cohort_add_test(health_test faults_test.cpp network_test.cpp)
add_dependencies(health_test fault_job)
