set(check ${CMAKE_CURRENT_SOURCE_DIR}/check-symbols)
add_test(NAME Exports.MatchTheList COMMAND ${check} $<TARGET_FILE:cohort_core>)
set_tests_properties(Exports.MatchTheList PROPERTIES TIMEOUT 60 LABELS exports)

cohort_add_test(layout_test layout_test.cpp)
