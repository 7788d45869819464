cohort_add_job(fault_job fault_job.cpp)

cohort_add_test(health_test faults_test.cpp network_test.cpp)
add_dependencies(health_test cohort_cli fault_job)
