target_sources(cohort_core PRIVATE
  capabilities.cpp instance.cpp loader.cpp serial_model.cpp store_model.cpp)

target_sources(cohort_internal PRIVATE funnel.cpp)

set(shared_with_the_command folders.cpp imports.cpp shared_object.cpp)
target_sources(cohort_internal PRIVATE ${shared_with_the_command})
# Some need libcohort, so they stay objects of their own, which other programs can leave out.
set_source_files_properties(${shared_with_the_command} TARGET_DIRECTORY cohort_internal
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
