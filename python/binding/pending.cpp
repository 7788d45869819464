#include "pending.hpp"

#include <nanobind/stl/vector.h>
#include <pthread.h>
#include <sys/eventfd.h>

#include <list>
#include <utility>
#include <vector>

#include "interrupts.hpp"

namespace cohort::python {
namespace {

// The calls that have ended, for the thread of cohort/_completions.py. libcohort's threads must not
// wait for the GIL, so they only add to this list and write to an eventfd.
struct Completed {
  std::mutex mutex;
  std::vector<std::uint64_t> keys;
  int event = -1;
};

Completed* completed = new Completed;  // A forked child gets a new one.

void announce(std::uint64_t key) {
  const std::lock_guard lock(completed->mutex);
  completed->keys.push_back(key);
  ::eventfd_write(completed->event, 1);
}

// The calls that Python has dropped before their end. The GIL guards them. They are never
// destroyed, so that their memory lasts until libcohort closes the scope at exit.
std::list<std::unique_ptr<Pending::Call>>& dropped_calls() {
  static auto* const calls = new std::list<std::unique_ptr<Pending::Call>>;
  return *calls;
}

// A long list is searched only when it has doubled, so that each call pays for few others.
void release_ended_calls() {
  constexpr std::size_t few = 16;
  static std::size_t left_last_time = 0;
  auto& dropped = dropped_calls();
  if (dropped.empty() || (dropped.size() > few && dropped.size() < 2 * left_last_time)) return;
  auto calls = std::exchange(dropped, {});
  quietly_without_gil([&] {
    for (const auto& call : calls) call->has_ended = call->release_if_done();
  });
  std::erase_if(calls, [](const auto& call) { return call->has_ended.load(); });
  left_last_time = calls.size();
  dropped.splice(dropped.begin(), calls);
}

}  // namespace

bool Pending::Call::release_if_done() {
  if (!work.done()) return false;
  work = {};
  return true;
}

Pending::Pending(nb::object arrays, const CallOptions& options)
    : call_(new Call{std::move(arrays)}), options_(options) {
  release_ended_calls();
}

Pending::~Pending() {
  if (!call_->has_ended && Py_IsInitialized() != 0)
    quietly_without_gil([this] { call_->has_ended = call_->release_if_done(); });
  if (!call_->has_ended) dropped_calls().push_back(std::move(call_));
}

template <class Action>
void Pending::with_work(const Action& action) {
  without_gil(options_, [&] {
    const std::lock_guard lock(call_->mutex);
    if (call_->error) std::rethrow_exception(call_->error);
    action(call_->work);
  });
}

void Pending::wait() {
  with_work([this](Work& work) {
    try {
      work.wait();
    } catch (const std::exception&) {
      call_->error = std::current_exception();
      throw;
    }
    call_->has_ended = true;
  });
}

void Pending::order_stream(std::uintptr_t stream) {
  // NOLINTNEXTLINE(*-no-int-to-ptr)
  with_work([stream](Work& work) { work.order_stream(reinterpret_cast<void*>(stream)); });
}

bool Pending::done() {
  bool is_done = false;
  without_gil([&] {
    // Another thread may be waiting.
    const std::unique_lock lock(call_->mutex, std::try_to_lock);
    is_done = lock ? call_->work.done() : call_->has_ended.load();
  });
  return is_done;
}

void Pending::announce_end(std::uint64_t key) {
  without_gil([&] {
    const std::lock_guard lock(call_->mutex);
    call_->work.on_completion([key](const std::exception_ptr& /*error*/) { announce(key); });
  });
}

void bind_pending(nb::module_& module) {
  ::pthread_atfork(nullptr, nullptr, [] { completed = new Completed; });
  nb::class_<Pending>(module, "Pending")
      .def("wait", &Pending::wait)
      .def("done", &Pending::done)
      .def("order_stream", &Pending::order_stream)
      .def("announce_end", &Pending::announce_end)
      .def_prop_ro("sender", [](Pending& pending) { return pending.sender(); });
  module.def("announce_ends_to", [](int event) {
    const std::lock_guard lock(completed->mutex);
    completed->event = event;
  });
  module.def("announce", announce);
  module.def("take_completed", [] {
    const std::lock_guard lock(completed->mutex);
    return std::exchange(completed->keys, {});
  });
}

}  // namespace cohort::python
