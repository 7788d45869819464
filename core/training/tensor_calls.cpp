// What the header-only libtorch adapter needs from the library.
#include "cohort/detail/tensor_calls.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <atomic>

#include "call/description.hpp"
#include "call/packing.hpp"
#include "cohort/device.hpp"
#include "device/device_runtime.hpp"
#include "group/access.hpp"

namespace cohort::detail {

void call_on_tensors(const TensorCall& call, const Communicator& comm, const CallOptions& options) {
  Access::group(comm).call({.operation = call.operation,
                            .options = options,
                            .in = call.in,
                            .out = call.out,
                            .reduction = call.reduction,
                            .root = call.root,
                            .in_counts = call.in_counts,
                            .out_counts = call.out_counts,
                            .value_type = call.description});
}

void broadcast_packed(const std::vector<Buffer>& buffers, std::string_view description, int root,
                      const Communicator& comm, const CallOptions& options) {
  Scratch scratch;
  for_each_pack(
      buffers, Access::group(comm).pack_limits(), scratch,
      comm.get_rank() == root ? PackCopies::in : PackCopies::out, [&](const Buffer& pack) {
        call_on_tensors({Operation::broadcast, pack, pack, description, {}, root}, comm, options);
      });
}

void order_streams(Device device, void* earlier, void* later) {
  const DeviceRuntime runtime(backend_accelerator(), device);
  const DeviceRuntime::Owned event = runtime.new_event();
  runtime.record(event, earlier);
  runtime.order(event, later);
}

void warn_of_lost_gradient(std::string_view operation, const Communicator& comm,
                           const CallOptions& options) {
  // A process id rather than a flag, so that a forked worker warns even if its parent has.
  static std::atomic<pid_t> warned_in = 0;
  if (const pid_t self = ::getpid(); warned_in.exchange(self) == self) return;
  const Job& job = Access::group(comm).job();
  job.settings.log.warning(fmt::format(
      "{0} at {1} on rank {2} got a tensor that needs a gradient, but autograd does not record "
      "this call; inside a loss use cohort::autograd::{0}, and otherwise pass tensor.detach()",
      operation, name_call_site(options), job.placement.rank));
}

void warn_on_first_rank(std::string_view text, const Communicator& comm) {
  if (comm.get_rank() == 0) Access::group(comm).job().settings.log.warning(text);
}

}  // namespace cohort::detail
