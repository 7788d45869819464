cohort_add_test(os_test cgroup_test.cpp frames_test.cpp limits_test.cpp)
add_dependencies(os_test fault_job supervised_job)
