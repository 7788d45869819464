#include "group/job.hpp"

#include "call/description.hpp"
#include "os/text.hpp"
#include "tracing/collection.hpp"

namespace cohort::detail {

DeviceRuntime Job::select_device() {
  // A stream-ordered backend has chosen already, perhaps in a way of its own.
  const Device known = device;
  const DeviceRuntime runtime = DeviceRuntime::select(
      accelerator(), placement.device_rank,
      known != Device{} ? known.index : settings.device_of(placement.device_rank));
  device = runtime.device();
  return runtime;
}

void Job::fail_in_call(const Request& request, Recorder& recorder) {
  try {
    throw;
  } catch (const SignatureMismatch&) {
    recorder.keep_mismatch(describe_call(recorder.entered(), request.signature,
                                         request.options.file, request.options.line,
                                         describe_digested(request)));
    watchdog.fail_call(recorder, Inquiry::Reason::mismatch, "");
  } catch (const MismatchError& error) {
    watchdog.fail({Failure::Kind::mismatch, error.rank(), text_of(std::current_exception())});
  } catch (const TimeoutError& error) {
    watchdog.fail(Failure::delay(error.rank(), text_of(std::current_exception())));
  } catch (const std::exception&) {
    // A call also ends here when another rank's failure has aborted the backend. `fail_call` then
    // throws that first cause.
    watchdog.fail_call(recorder, Inquiry::Reason::transport, text_of(std::current_exception()));
  }
}

void Job::add_subgroup(const std::shared_ptr<Group>& group) {
  const std::lock_guard lock(mutex_);
  std::erase_if(subgroups_, [](const auto& other) { return other.expired(); });
  subgroups_.push_back(group);
}

std::vector<std::shared_ptr<Group>> Job::subgroups() {
  std::vector<std::shared_ptr<Group>> alive;
  const std::lock_guard lock(mutex_);
  for (const auto& weak : subgroups_) {
    if (auto group = weak.lock()) alive.push_back(std::move(group));
  }
  return alive;
}

void Job::leave(Close close) noexcept {
  const auto depart = [&] { departure.leave(std::move(close)); };
  tracer == nullptr ? depart() : finish_trace(*tracer, control, settings, placement, depart);
  departure.drop_kept_instances();
}

void Job::disconnect() {
  control.stop();
  server.reset();
}

const std::vector<std::weak_ptr<Group>>& Job::abandon_in_child() noexcept {
  watchdog.is_in_forked_child = true;
  control.close_in_child();
  if (server != nullptr) server->close_in_child();
  return subgroups_;
}

}  // namespace cohort::detail
