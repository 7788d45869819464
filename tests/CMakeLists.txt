find_package(GTest REQUIRED)
include(GoogleTest)

# Tests wait far more than they compute, so they are built for compile time.
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-O0>)

add_library(cohort_test_support STATIC
  support/check.cpp support/command.cpp support/launching.cpp support/main.cpp support/ranks.cpp
  support/running_job.cpp)
target_include_directories(cohort_test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(cohort_test_support PUBLIC cohort::core cohort_internal GTest::gmock)

set(backends shm)
if(COHORT_HAS_GLOO)
  list(APPEND backends gloo)
endif()
if(COHORT_HAS_MPI)
  list(APPEND backends mpi horovod)
endif()
list(JOIN backends " " backends)
target_compile_definitions(cohort_test_support PRIVATE
  BACKENDS="${backends}" BUILD_DIR="${PROJECT_BINARY_DIR}" SOURCE_DIR="${PROJECT_SOURCE_DIR}")

# cohort_precompile(<name> <header>...) compiles headers once, for the tests that are added after it
# in this folder and below.
function(cohort_precompile name)
  set(empty ${CMAKE_CURRENT_BINARY_DIR}/empty.cpp)
  file(CONFIGURE OUTPUT ${empty} CONTENT "")
  add_library(${name} OBJECT ${empty})
  target_link_libraries(${name} PRIVATE cohort_test_support)
  target_precompile_headers(${name} PRIVATE ${ARGN})
  set(precompiled ${name} PARENT_SCOPE)
endfunction()
cohort_precompile(test_headers <cohort/cohort.hpp> <filesystem> <fmt/format.h> <gmock/gmock.h> <thread>)

# cohort_add_test(<name> [SLOTS <count>] <source>...) builds bin/<name> and registers each of its
# tests with CTest, with a deadline and with the folder's name as the label. Tests that compute more
# than they wait take several of CTest's parallel slots, so that fewer run beside them.
function(cohort_add_test name)
  cmake_parse_arguments(test "" SLOTS "" SLOTS 1 ${ARGN})
  add_executable(${name} ${test_UNPARSED_ARGUMENTS})
  target_link_libraries(${name} PRIVATE cohort_test_support)
  add_dependencies(${name} cohort_plugins)
  target_precompile_headers(${name} REUSE_FROM ${precompiled})
  # The headers are compiled with -fPIC, as a library's, and a program must agree with them.
  target_compile_options(${name} PRIVATE -fPIC)
  cmake_path(GET CMAKE_CURRENT_SOURCE_DIR FILENAME label)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
    PROPERTIES TIMEOUT 180 LABELS ${label} PROCESSORS ${test_SLOTS})
endfunction()

# cohort_add_job(<name> <source>...) builds bin/<name>, a program that tests start.
function(cohort_add_job name)
  add_executable(${name} ${ARGN})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${name} PRIVATE cohort::core)
endfunction()

cohort_add_job(fault_job support/fault_job.cpp)
cohort_add_job(launch_probe support/launch_probe.cpp)
target_link_libraries(launch_probe PRIVATE cohort_internal)

if(COHORT_HAS_MPI)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI REQUIRED QUIET COMPONENTS CXX)
endif()

cohort_add_folders()
