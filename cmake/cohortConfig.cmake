# find_package(cohort) gives:
#
#   cohort::core        the library, for applications in C++ or C
#   cohort::headers     the headers alone, for backends
#   cohort_add_backend  builds a backend as a plugin
include(${CMAKE_CURRENT_LIST_DIR}/cohortTargets.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/CohortPlugin.cmake)
