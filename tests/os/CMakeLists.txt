cohort_add_test(os_test cgroup_test.cpp cpu_shares_test.cpp frames_test.cpp keepalive_test.cpp
                limits_test.cpp per_thread_test.cpp ports_test.cpp)
add_dependencies(os_test cohort_cli fault_job)
