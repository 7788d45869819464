cohort_add_job(elastic_job elastic_job.cpp)

cohort_add_test(elastic_test
  chaos_test.cpp endings_test.cpp launchers_test.cpp losses_test.cpp nodes_test.cpp)
add_dependencies(elastic_test cohort_cli cohort_template elastic_job)
