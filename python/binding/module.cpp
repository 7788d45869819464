#include "binding.hpp"

NB_MODULE(_core, module) {
  using namespace cohort::python;
  // Calls that are pending at exit keep their objects on purpose.
  nb::set_leak_warnings(false);
  bind_errors();
  bind_call_sites(module);
  bind_interrupts(module);
  bind_views(module);
  bind_pending(module);
  bind_communicator(module);
  bind_quick_all_reduce(module);
  bind_scope(module);
  bind_elastic(module);
}
