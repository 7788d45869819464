cohort_add_test(call_test arguments_test.cpp packing_test.cpp)
