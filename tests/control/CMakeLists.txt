cohort_add_job(deadlock_job deadlock_job.cpp)

cohort_add_test(control_test
  admission_test.cpp deadlock_test.cpp deadlocked_jobs_test.cpp failure_latch_test.cpp
  handshake_test.cpp hub_test.cpp server_test.cpp)
add_dependencies(control_test cohort_cli deadlock_job fault_job launch_probe)
