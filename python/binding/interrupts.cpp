#include "interrupts.hpp"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <exception>
#include <thread>

#include "binding.hpp"
#include "cohort/parallel.hpp"
#include "errors.hpp"

namespace cohort::python {
namespace {

using namespace std::chrono_literals;

std::atomic<int> watcher_pipe = -1;
std::atomic<unsigned long> main_thread = 0;
std::atomic<bool> is_main_thread_waiting = false;
std::atomic<std::uintptr_t> interrupts_seen = 0;
std::atomic<std::uintptr_t> interrupts_answered = 0;
std::atomic<sighandler_t> handler_of_python = nullptr;
std::atomic<bool> has_printed_stacks = false;

bool tell_watcher(char news) { return ::write(watcher_pipe, &news, 1) == 1; }

void on_interrupt(int signal) {
  const int saved = errno;
  handler_of_python.load()(signal);
  ++interrupts_seen;
  tell_watcher('i');
  errno = saved;
}

// Each use of `signal.signal` removes our handler. Another library's may call ours, so it stays.
void stay_in_front_of_python() {
  struct sigaction action{};
  ::sigaction(SIGINT, nullptr, &action);
  const sighandler_t found = action.sa_handler;
  if (found == SIG_DFL || found == SIG_IGN || (action.sa_flags & SA_SIGINFO) != 0) return;
  if (handler_of_python == nullptr) handler_of_python = found;
  if (found != handler_of_python) return;
  action.sa_handler = on_interrupt;
  ::sigaction(SIGINT, &action, nullptr);
}

// Python may end a daemon thread that asks for the GIL at exit, by unwinding through C++.
void take_gil_back(PyThreadState* state) {
  while (Py_IsInitialized() == 0 && ::gettid() != ::getpid()) ::pause();
  PyEval_RestoreThread(state);
}

int note_answer(void* seen) {
  interrupts_answered =
      std::max(interrupts_answered.load(), reinterpret_cast<std::uintptr_t>(seen));
  return 0;
}

// This thread cannot take the GIL, which a stuck thread might hold for ever.
void have_stacks_printed(const char* /*cause*/) {
  if (!tell_watcher('x')) return;
  for (int looks = 0; looks < 100 && !has_printed_stacks; ++looks)
    std::this_thread::sleep_for(10ms);
}

}  // namespace

void without_gil(const std::function<void()>& action) {
  const bool is_main = ::pthread_self() == main_thread;
  if (is_main) {
    stay_in_front_of_python();
    interrupts_answered = interrupts_seen.load();
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    is_main_thread_waiting = true;
  }
  std::exception_ptr error;
  PyThreadState* const state = PyEval_SaveThread();
  try {
    action();
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  take_gil_back(state);
  if (is_main) is_main_thread_waiting = false;
  if (!error) return;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
  std::rethrow_exception(error);
}

void without_gil(const CallOptions& call, const std::function<void()>& action) {
  try {
    without_gil(action);
  } catch (const Error& error) {
    rethrow_with_call_site(error, call);
  }
}

BackInPython::BackInPython() noexcept : is_main_(::pthread_self() == main_thread) {
  if (is_main_) was_waiting_ = is_main_thread_waiting.exchange(false);
}

BackInPython::~BackInPython() {
  if (is_main_) is_main_thread_waiting = was_waiting_;
}

void quietly_without_gil(const std::function<void()>& action) noexcept {
  PyThreadState* const state = PyEval_SaveThread();
  action();
  take_gil_back(state);
}

void bind_interrupts(nb::module_& module) {
  ::pthread_atfork(nullptr, nullptr, [] {
    watcher_pipe = -1;
    main_thread = 0;
    is_main_thread_waiting = false;
  });
  module.def("report_to_watcher", [](int pipe, unsigned long main_thread_ident) {
    watcher_pipe = pipe;
    main_thread = main_thread_ident;
    interrupts_answered = interrupts_seen.load();
    set_forced_exit_handler(have_stacks_printed);
  });
  module.def("unanswered_interrupts", [] {
    const std::uintptr_t seen = interrupts_seen;
    if (seen == interrupts_answered) return std::uintptr_t{0};
    // The main thread runs this as soon as it runs Python code, and so its signal handlers.
    Py_AddPendingCall(note_answer, reinterpret_cast<void*>(seen));  // NOLINT(*-no-int-to-ptr)
    return seen - interrupts_answered;
  });
  module.def("is_main_thread_waiting", [] { return is_main_thread_waiting.load(); });
  module.def("note_stacks_printed", [] { has_printed_stacks = true; });
}

}  // namespace cohort::python
