cohort_add_test(soak_test SLOTS 3 soak_test.cpp)
