cohort_add_test(group_test allocate_test.cpp async_test.cpp groups_test.cpp)
