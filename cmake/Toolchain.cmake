# The oldest compilers that build cohort, and where to look for libraries that fit the compiler.
# docs/support.md has the table of versions.

set(COHORT_WAY_OUT
  "COHORT_DEPENDENCIES=conda scripts/test takes a compiler and all libraries from conda-forge.")
if(SKBUILD)
  set(COHORT_WAY_OUT "In a checkout, `scripts/install-deps python` installs all that pip needs.")
endif()

set(oldest_GNU 11)
set(oldest_Clang 16)
if(CMAKE_CXX_COMPILER_VERSION VERSION_LESS "${oldest_${CMAKE_CXX_COMPILER_ID}}")
  message(FATAL_ERROR
    "cohort needs g++ ${oldest_GNU} or clang ${oldest_Clang}, or later, but ${CMAKE_CXX_COMPILER} is "
    "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}. Name another in a fresh build folder, as "
    "with -DCMAKE_CXX_COMPILER=g++ or -DCMAKE_CXX_COMPILER=clang++-19. ${COHORT_WAY_OUT}")
endif()

# A new clang may still be paired with an old system's C++ library.
include(CheckCXXSourceCompiles)
set(CMAKE_REQUIRED_QUIET ON)
check_cxx_source_compiles([[
  #include <version>
  #if defined(_GLIBCXX_RELEASE) && _GLIBCXX_RELEASE < 11
  #error
  #endif
  int main() {}]] COHORT_HAS_CXX_LIBRARY)
unset(CMAKE_REQUIRED_QUIET)
if(NOT COHORT_HAS_CXX_LIBRARY)
  unset(COHORT_HAS_CXX_LIBRARY CACHE)
  message(FATAL_ERROR
    "cohort needs libstdc++ 11 or later, but ${CMAKE_CXX_COMPILER} has an older one or none. "
    "Install g++ ${oldest_GNU} or later beside it. ${COHORT_WAY_OUT}")
endif()

# conda's compilers bring a C library of their own, with which the system's headers and libraries
# do not mix. So their own folder is searched, and the system's are not.
cmake_path(GET CMAKE_CXX_COMPILER PARENT_PATH compiler_prefix)
cmake_path(GET compiler_prefix PARENT_PATH compiler_prefix)
if(EXISTS "${compiler_prefix}/conda-meta" AND
   NOT "/usr/include" IN_LIST CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES)
  list(APPEND CMAKE_PREFIX_PATH "${compiler_prefix}")
  list(APPEND CMAKE_LIBRARY_PATH ${CMAKE_CXX_IMPLICIT_LINK_DIRECTORIES})
  list(APPEND CMAKE_IGNORE_PREFIX_PATH / /usr /usr/local)
endif()
