# An outside project, for scripts/check-packaging. It is no part of cohort's own build.
cmake_minimum_required(VERSION 3.22)
project(app LANGUAGES CXX)

if(COHORT_GIT_URL)
  include(FetchContent)
  FetchContent_Declare(cohort GIT_REPOSITORY ${COHORT_GIT_URL} GIT_TAG main)
  set(flags "${CMAKE_CXX_FLAGS}")
  FetchContent_MakeAvailable(cohort)

  get_directory_property(options COMPILE_OPTIONS)
  if(options OR CMAKE_BUILD_TYPE OR CMAKE_CXX_STANDARD OR CMAKE_CXX_VISIBILITY_PRESET
     OR CMAKE_RUNTIME_OUTPUT_DIRECTORY OR NOT CMAKE_CXX_FLAGS STREQUAL flags)
    message(FATAL_ERROR "cohort changed its parent's settings")
  endif()
  if(TARGET cohort_test_support OR TARGET hello_c OR EXISTS ${CMAKE_BINARY_DIR}/CPackConfig.cmake)
    message(FATAL_ERROR "cohort added its tests, examples or packages to its parent")
  endif()
else()
  find_package(cohort 1 REQUIRED)
endif()

add_executable(app main.cpp)
target_link_libraries(app PRIVATE cohort::core)
