// The parts of the module cohort._core. python/cohort/_core.pyi describes what they define.
#pragma once

#include <nanobind/nanobind.h>

namespace cohort::python {

namespace nb = nanobind;

void bind_call_sites(nb::module_& module);
void bind_communicator(nb::module_& module);
void bind_elastic(nb::module_& module);
void bind_errors();
void bind_interrupts(nb::module_& module);
void bind_pending(nb::module_& module);
void bind_quick_all_reduce(nb::module_& module);
void bind_scope(nb::module_& module);
void bind_views(nb::module_& module);

}  // namespace cohort::python
