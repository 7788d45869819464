add_library(cohort_headers INTERFACE)
add_library(cohort::headers ALIAS cohort_headers)
set_target_properties(cohort_headers PROPERTIES EXPORT_NAME headers)
target_compile_features(cohort_headers INTERFACE cxx_std_20)
target_include_directories(cohort_headers INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)

# The parts without process-wide state. The cohort command and the unit tests link them as well.
add_library(cohort_internal STATIC)
target_include_directories(cohort_internal PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(cohort_internal PUBLIC cohort_headers fmt::fmt Threads::Threads ${CMAKE_DL_LIBS})
target_link_libraries(cohort_internal PRIVATE cohort_nettle)
cohort_optimise_lightly(cohort_internal)

add_library(cohort_core SHARED)
add_library(cohort::core ALIAS cohort_core)
set_target_properties(cohort_core PROPERTIES
  OUTPUT_NAME cohort EXPORT_NAME core VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
target_link_libraries(cohort_core PUBLIC cohort_headers PRIVATE cohort_internal)

# g++ would clear each call's arguments with a string instruction, whose start takes a tenth of a
# small call. clang's tools refuse this option, and read the commands of builds that are not unity.
if(CMAKE_UNITY_BUILD AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  target_compile_options(cohort_core PRIVATE -mmemset-strategy=vector_loop:512:noalign,libcall:-1:noalign)
endif()

# It registers exit and fork handlers, so it must stay loaded.
target_link_options(cohort_core PRIVATE LINKER:-z,nodelete LINKER:-Bsymbolic-functions)

set(exports ${PROJECT_SOURCE_DIR}/cmake/libcohort.map)
target_link_options(cohort_core PRIVATE "LINKER:--version-script=${exports}")
set_target_properties(cohort_core PROPERTIES LINK_DEPENDS ${exports})

# Each folder adds its sources to one of the two.
cohort_add_folders()
