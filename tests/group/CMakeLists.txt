cohort_add_job(print_topology print_topology.cpp)

cohort_add_test(group_test async_test.cpp groups_test.cpp memory_test.cpp)
add_dependencies(group_test cohort_cli cohort_template print_topology)
