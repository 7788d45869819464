cohort_add_test(membership_test SLOTS 2 simulation.cpp simulation_test.cpp succession_test.cpp)
