cohort_add_test(kernels_test kernels_test.cpp)
