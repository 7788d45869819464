#include "cohort/stop_request.hpp"

#include <atomic>

#include "os/signals.hpp"

namespace cohort {
namespace {

std::atomic<bool> exists = false;
std::atomic<bool> requested = false;

}  // namespace

struct StopRequest::State {
  State() {
    if (exists.exchange(true)) throw Error("only one StopRequest may exist at a time");
    requested = false;
  }
  ~State() { exists = false; }

  detail::SignalHandlers handlers;
};

StopRequest::StopRequest(const std::vector<int>& signals) : state_(std::make_unique<State>()) {
  for (const int signal : signals) {
    state_->handlers.install(signal, [](int, siginfo_t*, void*) { requested = true; });
  }
}

StopRequest::~StopRequest() = default;

void StopRequest::request() noexcept { requested = true; }

bool StopRequest::agreed(const Communicator& comm, const CallOptions& options) {
  return comm.all_reduce_value(requested.load(), Op::max, options);
}

}  // namespace cohort
