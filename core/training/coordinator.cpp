// The Coordinator's public methods. Each checks its arguments, and hands the call to the Scheduler.
#include "cohort/coordinator.hpp"

#include <fmt/format.h>

#include <cmath>

#include "call/validation.hpp"
#include "group/access.hpp"
#include "os/text.hpp"
#include "training/scheduler.hpp"

namespace cohort {
namespace {

using detail::Submission;

constexpr std::size_t longest_name = 4096;

[[noreturn]] void refuse(std::string_view name, std::string_view reason) {
  throw Error(fmt::format("tensor {}: {}", detail::quote(name), reason));
}

std::shared_ptr<const detail::DeviceRuntime::Owned> mark_stream(const Communicator& comm,
                                                                const detail::Request& request) {
  if (!request.is_on_device()) return nullptr;
  const detail::DeviceRuntime runtime(detail::Access::group(comm).job().accelerator(),
                                      request.in.device());
  if (runtime.describe(request.options.stream).capture != 0) {
    throw Error("the stream is capturing a graph, which a Coordinator's calls cannot join");
  }
  auto event = std::make_shared<detail::DeviceRuntime::Owned>(runtime.new_event());
  runtime.record(*event, request.options.stream);
  return event;
}

// Validates the call as it is submitted. Once the ranks have agreed on it, it is too late to
// refuse.
Submission checked(const Communicator& comm, std::string_view name, const detail::Request& given) {
  if (name.size() > longest_name) {
    refuse(name, fmt::format("a name may have {} bytes at most", longest_name));
  }
  const int rank = comm.get_rank();
  const int size = comm.get_world_size();
  detail::Request request = given;
  std::shared_ptr<const detail::DeviceRuntime::Owned> is_ready;
  try {
    detail::validate(request, rank, size);
    is_ready = mark_stream(comm, request);
  } catch (const Error&) {
    refuse(name, detail::text_of(std::current_exception()));
  }
  const Reduction& op = request.reduction;
  if (!std::isfinite(op.prescale * op.postscale)) refuse(name, "a scale must be finite");
  const detail::TensorSignature signature{.operation = request.operation,
                                          .type = request.in.type(),
                                          .op = op.op,
                                          .on_device = request.in.device() != Device{},
                                          .root = request.root,
                                          .count = request.block,
                                          .prescale = op.prescale,
                                          .postscale = op.postscale};
  return {{std::string(name), signature},
          given.in,
          given.out,
          nullptr,
          given.options,
          std::move(is_ready)};
}

}  // namespace

Coordinator::Coordinator(const Communicator& comm, const CoordinatorOptions& options,
                         const CallOptions& call)
    : scheduler_(detail::Scheduler::make(comm, options, call)) {}

Coordinator& Coordinator::operator=(Coordinator&& other) noexcept {
  Coordinator taken(std::move(other));
  std::swap(scheduler_, taken.scheduler_);
  return *this;
}

Coordinator::~Coordinator() {
  if (scheduler_) scheduler_->close();
}

detail::Scheduler& Coordinator::scheduler() const {
  if (!scheduler_) throw Error("this Coordinator was moved from");
  return *scheduler_;
}

Work Coordinator::all_reduce(std::string_view name, Buffer data, Reduction op,
                             const CallOptions& options) {
  return scheduler().submit(
      checked(scheduler().parent(), name, {Operation::all_reduce, options, data, data, op}));
}

Work Coordinator::broadcast(std::string_view name, Buffer data, int root,
                            const CallOptions& options) {
  return scheduler().submit(
      checked(scheduler().parent(), name, {Operation::broadcast, options, data, data, {}, root}));
}

Work Coordinator::all_gather(std::string_view name, AsyncInput in, Buffer out,
                             const CallOptions& options) {
  return scheduler().submit(
      checked(scheduler().parent(), name, {Operation::all_gather, options, in, out}));
}

Work Coordinator::gather_resized(std::string_view name, ConstBuffer in, ConstBuffer out,
                                 std::function<Buffer(std::size_t)> resize,
                                 const CallOptions& options) {
  // The counts are not known yet, so the input is checked as that of a broadcast.
  const Buffer alone(const_cast<void*>(in.data()), in.count(), in.type());
  Submission submission =
      checked(scheduler().parent(), name, {Operation::broadcast, options, alone, alone, {}, 0});
  if (in.type() != out.type() || in.device() != Device{}) {
    refuse(name, fmt::format("the input must be {} in host memory, like the output",
                             name_of(out.type())));
  }
  const std::less<> before;
  if (in.count() != 0 && !before(in.data(), out.data()) &&
      before(in.data(), out.slice(out.count(), 0).data())) {
    refuse(name, "the input lies in the output, which is about to be resized");
  }
  submission.signature = {.operation = Operation::all_gather_v, .type = in.type()};
  submission.resize = std::move(resize);
  return scheduler().submit(std::move(submission));
}

int Coordinator::join(const CallOptions& options) { return scheduler().join(options); }

}  // namespace cohort
