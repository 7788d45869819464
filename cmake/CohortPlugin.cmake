# cohort_add_backend(<name> <source>...)
#
# Builds the plugin libcohort_<name>.so as the target cohort_<name>. It sees cohort's headers, links
# nothing of cohort's, and exports only its entry point.
function(cohort_add_backend name)
  add_library(cohort_${name} MODULE ${ARGN})
  target_link_libraries(cohort_${name} PRIVATE cohort::headers)
  set(exports ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/plugin.map)
  target_link_options(cohort_${name} PRIVATE "LINKER:--version-script=${exports}")
  set_target_properties(cohort_${name} PROPERTIES
    PREFIX lib C_VISIBILITY_PRESET hidden CXX_VISIBILITY_PRESET hidden)
endfunction()
