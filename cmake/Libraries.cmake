# Finds the libraries that core and the command need, and refuses those that are too old.
# docs/installing.md has the table of versions.

function(cohort_require name package found oldest)
  if(NOT found)
    set(problem "none was found")
  elseif(found VERSION_LESS oldest)
    set(problem "the one found is ${found}")
  else()
    return()
  endif()
  message(FATAL_ERROR "cohort needs ${name} ${oldest} or later (Debian's ${package}), but ${problem}. "
    "Install it, or name its prefix in CMAKE_PREFIX_PATH. ${COHORT_WAY_OUT}")
endfunction()

# The number that one of `headers` in `folder` defines as `macro`, or nothing.
function(cohort_read_macro result macro folder)
  set(${result} "" PARENT_SCOPE)
  foreach(header IN LISTS ARGN)
    if(EXISTS "${folder}/${header}")
      file(STRINGS "${folder}/${header}" lines REGEX "^#define ${macro} +[0-9]")
      if(lines MATCHES "${macro} +([0-9]+)")
        set(${result} ${CMAKE_MATCH_1} PARENT_SCOPE)
      endif()
    endif()
  endforeach()
endfunction()

find_package(Threads REQUIRED)

find_package(fmt QUIET)
cohort_require(fmt libfmt-dev "${fmt_VERSION}" 9.1)

find_package(nlohmann_json QUIET)
cohort_require(nlohmann_json nlohmann-json3-dev "${nlohmann_json_VERSION}" 3.11)

# Nettle has no CMake package.
find_path(NETTLE_INCLUDE_DIR nettle/hmac.h)
find_library(NETTLE_LIBRARY nettle)
set(found "")
if(NETTLE_LIBRARY)
  cohort_read_macro(major NETTLE_VERSION_MAJOR "${NETTLE_INCLUDE_DIR}" nettle/version.h)
  cohort_read_macro(minor NETTLE_VERSION_MINOR "${NETTLE_INCLUDE_DIR}" nettle/version.h)
  string(JOIN . found ${major} ${minor})
endif()
cohort_require(Nettle nettle-dev "${found}" 3.8)
add_library(cohort_nettle UNKNOWN IMPORTED)
set_target_properties(cohort_nettle PROPERTIES
  IMPORTED_LOCATION ${NETTLE_LIBRARY} INTERFACE_INCLUDE_DIRECTORIES ${NETTLE_INCLUDE_DIR})

if(COHORT_BUILD_CLI OR COHORT_BUILD_TESTS)
  find_package(CLI11 QUIET)
  cohort_require(CLI11 libcli11-dev "${CLI11_VERSION}" 2.1)
endif()

# Only the headers of these two are used.
find_path(HIGHWAY_INCLUDE_DIR hwy/highway.h)
set(parts "")
foreach(macro HWY_MAJOR HWY_MINOR HWY_PATCH)
  cohort_read_macro(part ${macro} "${HIGHWAY_INCLUDE_DIR}" hwy/highway.h hwy/base.h)
  list(APPEND parts ${part})
endforeach()
list(JOIN parts . found)
cohort_require(Highway libhwy-dev "${found}" 1.0.3)
