# The module cohort._core. `pip install .` builds it; see pyproject.toml.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind 3.1 CONFIG REQUIRED)
find_path(DLPACK_INCLUDE_DIR dlpack/dlpack.h)
if(NOT DLPACK_INCLUDE_DIR)
  message(FATAL_ERROR "The Python package needs DLPack (Debian's libdlpack-dev). ${COHORT_WAY_OUT}")
endif()

# Below Python 3.12, only a module that leaves nanobind's runtime to a package of its own can keep
# to the stable ABI.
set(sources call_site.cpp communicator.cpp elastic.cpp errors.cpp interrupts.cpp module.cpp
  pending.cpp quick_all_reduce.cpp scope.cpp view.cpp)
list(TRANSFORM sources PREPEND binding/)
nanobind_add_module(_core BACKEND_MODULE nanobind_backend BACKEND_PYPI nanobind_backend
  STABLE_ABI_VERSION 3.11 NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
target_include_directories(_core SYSTEM PRIVATE ${DLPACK_INCLUDE_DIR})
target_link_libraries(_core PRIVATE cohort::core)
