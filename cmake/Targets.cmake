# How cohort's own targets are built. These are directory settings, so a parent project that adds
# cohort as a subdirectory keeps its own.

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "The build type" FORCE)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

# Each target is compiled as one unit, which parses the headers once. So a name that is local to
# a file must be unique in its target.
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set(CMAKE_UNITY_BUILD ON)
endif()
if(NOT DEFINED CMAKE_UNITY_BUILD_BATCH_SIZE)
  set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
endif()

add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra;-Wpedantic>")
if(COHORT_WERROR)
  add_compile_options($<$<COMPILE_LANGUAGE:C,CXX>:-Werror>)
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  # g++ 12 reports impossible overlaps inside std::string (GCC bug 105329).
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Wno-restrict>)
endif()
if(CMAKE_UNITY_BUILD)
  # g++ takes the sources for headers then, whose classes should not use an unnamed namespace.
  add_compile_options($<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>)
endif()
if(COHORT_SANITIZE)
  add_compile_options(-fsanitize=${COHORT_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${COHORT_SANITIZE})
  # The code asks for g++'s macros, which clang 19 does not define.
  foreach(kind ADDRESS THREAD)
    string(TOLOWER ${kind} name)
    if(COHORT_SANITIZE MATCHES ${name} AND CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
      add_compile_definitions(__SANITIZE_${kind}__)
    endif()
  endforeach()
endif()

# For a target that mostly parses and waits, where full optimisation only lengthens the build.
function(cohort_optimise_lightly target)
  target_compile_options(${target} PRIVATE $<$<NOT:$<CONFIG:Debug>>:-O1>)
endfunction()

# cohort_part(<name> <found> <detail>) adds a line to the summary, and sets COHORT_HAS_<NAME>.
# COHORT_WITH_<NAME> is AUTO, ON (it is an error if the part cannot be built) or OFF.
function(cohort_part name found detail)
  string(TOUPPER ${name} upper)
  set(COHORT_WITH_${upper} AUTO CACHE STRING "Build ${name}: AUTO, ON or OFF")
  set(build OFF)
  if(NOT COHORT_WITH_${upper})
    set(line "off")
  elseif(found)
    set(build ON)
    set(line "yes, ${detail}")
  elseif(COHORT_WITH_${upper} STREQUAL "AUTO")
    set(line "no, it needs ${detail}")
  else()
    message(FATAL_ERROR "COHORT_WITH_${upper} is on, but it needs ${detail}")
  endif()
  set(COHORT_HAS_${upper} ${build} CACHE INTERNAL "")
  set_property(GLOBAL APPEND PROPERTY COHORT_SUMMARY "${name}: ${line}")
endfunction()

function(cohort_print_summary)
  get_property(lines GLOBAL PROPERTY COHORT_SUMMARY)
  message(STATUS "cohort ${PROJECT_VERSION}")
  foreach(line IN LISTS lines)
    message(STATUS "  ${line}")
  endforeach()
endfunction()

# Adds every folder below the current one that has a CMakeLists.txt, except those named.
function(cohort_add_folders)
  file(GLOB lists CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */CMakeLists.txt)
  foreach(list IN LISTS lists)
    cmake_path(GET list PARENT_PATH folder)
    if(NOT folder IN_LIST ARGN)
      add_subdirectory(${folder})
    endif()
  endforeach()
endfunction()
