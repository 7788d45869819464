// What the free functions of world.hpp and device.hpp need from the library.
#include "cohort/world.hpp"

#include "cohort/device.hpp"
#include "device/gpu.hpp"
#include "scope/scope.hpp"

namespace cohort {

const Communicator& detail::current() { return current_communicator(); }

Device select_device() {
  detail::Job& job = detail::Access::group(detail::current()).job();
  // Outside a scope, this refuses a process that a launcher has made one rank of several.
  job.check();
  job.device = detail::Gpu::select(job.placement.local_rank).device();
  return job.device;
}

}  // namespace cohort
