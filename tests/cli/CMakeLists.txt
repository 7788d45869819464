cohort_add_test(cli_test
  bench_test.cpp check_test.cpp report_test.cpp run_test.cpp torchrun_flags_test.cpp)
target_link_libraries(cli_test PRIVATE nlohmann_json::nlohmann_json)
add_dependencies(cli_test cohort_cli cohort_last_element fault_job launch_probe)
