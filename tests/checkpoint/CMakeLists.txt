cohort_add_test(checkpoint_test
  atomic_test.cpp command_test.cpp cuts_test.cpp damage_test.cpp manager_test.cpp)
add_dependencies(checkpoint_test cohort_cli)
