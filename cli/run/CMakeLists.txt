target_sources(cohort_cli PRIVATE
  flags.cpp node_rendezvous.cpp output.cpp plan.cpp relay.cpp run.cpp workers.cpp)
target_include_directories(cohort_cli PRIVATE ${PROJECT_SOURCE_DIR})
# Before glibc 2.34, openpty is in a library of its own.
target_link_libraries(cohort_cli PRIVATE util)
