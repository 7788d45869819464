// What the free functions of world.hpp and device.hpp need from the library.
#include "cohort/world.hpp"

#include "cohort/device.hpp"
#include "scope/scope.hpp"

namespace cohort {
namespace {

detail::DeviceRuntime select_runtime() {
  detail::Job& job = detail::Access::group(detail::current()).job();
  // Outside a scope, this refuses a process that a launcher has made one rank of several.
  job.require_real_world();
  return job.select_device();
}

}  // namespace

const Communicator& detail::current() { return current_communicator(); }

std::uint64_t generation() {
  const std::shared_ptr<detail::Scope> scope = detail::current_scope();
  return scope != nullptr && scope->generations() != nullptr ? scope->generations()->number() : 0;
}

Device select_device() { return select_runtime().device(); }

const cohort_accelerator* backend_accelerator() {
  return detail::Access::group(detail::current()).job().accelerator();
}

std::shared_ptr<void> make_stream() { return select_runtime().new_stream(); }

}  // namespace cohort
