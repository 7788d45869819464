set(check ${CMAKE_CURRENT_SOURCE_DIR}/check-symbols)
add_test(NAME Exports.MatchTheList COMMAND ${check} $<TARGET_FILE:cohort_core>)
add_test(NAME Exports.TheCommandMatchesItsList
  COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check-command $<TARGET_FILE:cohort_cli>)
set_tests_properties(Exports.MatchTheList Exports.TheCommandMatchesItsList PROPERTIES
  TIMEOUT 60 LABELS exports)

cohort_add_test(layout_test layout_test.cpp plugin_tables_test.cpp setting_names_test.cpp)
