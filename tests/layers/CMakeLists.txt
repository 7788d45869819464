add_test(NAME Layers.AFolderIncludesOnlyThoseBelowIt
  COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check-layers ${PROJECT_SOURCE_DIR})
add_test(NAME Layers.EachKindOfViolationIsNamed COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check-layers-test)
set_tests_properties(Layers.AFolderIncludesOnlyThoseBelowIt Layers.EachKindOfViolationIsNamed
  PROPERTIES TIMEOUT 60 LABELS layers)
