# An application that ships a backend of its own. It also builds alone, against an installed cohort.
cmake_minimum_required(VERSION 3.22)
project(ship_backend LANGUAGES CXX)
if(NOT TARGET cohort::core)
  find_package(cohort 1 REQUIRED)
endif()

cohort_add_backend(mailbox mailbox.cpp)

# The program does not link the backend. It looks for it in the folder "backends" beside itself.
add_executable(ship_backend main.cpp)
target_link_libraries(ship_backend PRIVATE cohort::core)
add_dependencies(ship_backend cohort_mailbox)
set_target_properties(cohort_mailbox PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY $<TARGET_FILE_DIR:ship_backend>/backends)
