cohort_add_job(chaos_job chaos_job.cpp)
target_compile_options(chaos_job PRIVATE -O2)

cohort_add_test(chaos_test chaos_test.cpp)
add_dependencies(chaos_test chaos_job cohort_cli)
