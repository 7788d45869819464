// cohort._core.Scope: joining a job, and spawning its workers from an interpreter.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>
#include <pthread.h>
#include <unistd.h>

#include <cstring>
#include <utility>

#include "cohort/detail/embedding.hpp"
#include "cohort/info.hpp"
#include "cohort/parallel.hpp"
#include "cohort/world.hpp"
#include "conversions.hpp"
#include "errors.hpp"
#include "interrupts.hpp"

namespace cohort::python {
namespace {

using Settings = std::map<std::string, std::string>;

// It has `set` and `check` and `get`, as PyTorch's stores do.
class StoreInPython final : public KeyValueStore {
 public:
  StoreInPython(nb::handle store, PythonCallbacks& callbacks)
      : store_(store), callbacks_(callbacks) {}

  void set(const std::string& key, const std::string& value) override {
    callbacks_.call([&] { store_.attr("set")(key, value); });
  }

  std::optional<std::string> get(const std::string& key) override {
    std::optional<std::string> value;
    callbacks_.call([&] {
      if (nb::cast<bool>(store_.attr("check")(std::vector{key})))
        value = text_of(store_.attr("get")(key));
    });
    return value;
  }

 private:
  nb::handle store_;
  PythonCallbacks& callbacks_;
};

// libcohort forks its workers while it has released the GIL, and again later for replacements.
// Python must hold the GIL across each of those forks, and hear of it on both sides.
thread_local PyThreadState* spawning_thread = nullptr;
bool has_just_forked = false;

void before_fork() {
  if (spawning_thread == nullptr) return;
  PyEval_RestoreThread(spawning_thread);
  PyOS_BeforeFork();
}

void after_fork_in_parent() {
  if (spawning_thread == nullptr) return;
  PyOS_AfterFork_Parent();
  PyEval_SaveThread();
}

// Only a child that becomes a worker runs Python again, so the rest is left until then.
void after_fork_in_child() { has_just_forked = std::exchange(spawning_thread, nullptr) != nullptr; }

void resume_python_after_fork() {
  if (!std::exchange(has_just_forked, false)) return;
  PyOS_AfterFork_Child();
  PyEval_SaveThread();
}

std::string run_fresh_worker(int local_rank, const std::string& task) {
  std::string result;
  // Its destructor would need the GIL, and the process ends after this.
  static auto* const callbacks = new PythonCallbacks;
  callbacks->call([&] {
    result = text_of(
        nb::module_::import_("cohort._workers").attr("run_task")(local_rank, bytes_of(task)));
  });
  return result;
}

const auto& fresh_worker() {
  static const Worker worker("python", run_fresh_worker);
  return worker;
}

class Scope {
 public:
  Scope(const std::string& backend, const Settings& settings) {
    without_gil([&] { parallel_ = new Parallel(backend, {.settings = settings}); });
    spawns_ = !is_initialized();
  }

  Scope(const std::string& backend, const Settings& settings, nb::handle store, int rank,
        int size) {
    PythonCallbacks callbacks;
    StoreInPython adapter(store, callbacks);
    callbacks.around([&] {
      without_gil(
          [&] { parallel_ = new Parallel(backend, adapter, rank, size, {.settings = settings}); });
    });
  }

  [[nodiscard]] bool spawns() const { return spawns_; }

  // `body` takes the local rank and returns bytes. A spawning scope calls it in forks.
  nb::list run(nb::handle body) {
    PyThreadState* const state = PyThreadState_Get();
    PythonCallbacks callbacks;
    const auto on_rank = [&](int local_rank) {
      resume_python_after_fork();
      std::string result;
      callbacks.call([&] { result = text_of(body(local_rank)); });
      return result;
    };
    std::vector<std::string> results;
    callbacks.around([&] {
      without_gil([&] {
        const auto reset = [](PyThreadState** thread) { *thread = nullptr; };
        const std::unique_ptr<PyThreadState*, decltype(reset)> forking(&spawning_thread, reset);
        if (spawns_) spawning_thread = state;
        results = open().run(on_rank);
      });
    });
    return list_of(results);
  }

  // Only for a spawning scope. `command` must lead to `run_if_worker`.
  nb::list run_fresh(const std::vector<nb::bytes>& command, const nb::bytes& task) {
    std::vector<std::string> words;
    words.reserve(command.size());
    for (const nb::bytes& word : command) words.push_back(text_of(word));
    detail::set_worker_command(std::move(words));
    const auto& worker = fresh_worker();
    run_if_worker();
    const std::string arguments = text_of(task);
    std::vector<std::string> results;
    without_gil([&] { results = open().run(worker, arguments); });
    return list_of(results);
  }

  void close() {
    without_gil([this] {
      const std::unique_ptr<Parallel> ending(std::exchange(parallel_, nullptr));
      if (ending != nullptr && !spawns_) finalize();
    });
  }

 private:
  [[nodiscard]] Parallel& open() const {
    if (parallel_ == nullptr) throw Error("this Parallel has ended");
    return *parallel_;
  }

  static nb::list list_of(const std::vector<std::string>& results) {
    nb::list list;
    for (const std::string& result : results) list.append(bytes_of(result));
    return list;
  }

  // Unless `close` deletes it, libcohort ends the scope at exit, when it knows the exit status.
  Parallel* parallel_ = nullptr;
  bool spawns_ = false;
};

}  // namespace

void bind_scope(nb::module_& module) {
  ::pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
  nb::class_<Scope>(module, "Scope")
      .def(nb::init<const std::string&, const Settings&>())
      .def(nb::init<const std::string&, const Settings&, nb::handle, int, int>())
      .def_prop_ro("spawns", &Scope::spawns)
      .def("run", &Scope::run)
      .def("run_fresh", &Scope::run_fresh)
      .def("close", &Scope::close);
  module.def("run_if_worker", [] {
    fresh_worker();
    without_gil(run_if_worker);
  });
  module.def("abort_job", [](const nb::bytes& reason) {
    quietly_without_gil([text = text_of(reason)] { abort_job(text); });
  });
  module.def("has_call_in_progress", [] {
    bool has_call = false;
    quietly_without_gil([&] { has_call = detail::has_call_in_progress(); });
    return has_call;
  });
  module.def("environment", [] {
    nb::dict variables;
    for (char* const* entry = environ; *entry != nullptr; ++entry) {
      const char* equals = std::strchr(*entry, '=');
      if (equals != nullptr && equals != *entry)
        variables[nb::bytes(*entry, equals - *entry)] = nb::bytes(equals + 1);
    }
    return variables;
  });
  module.def("is_initialized", is_initialized);
  module.def("generation", generation);
  module.def("version", version);
  module.def("available_backends", available_backends);
  module.def("launched_as", detail::launched_as);
  module.def("node_address", detail::node_address);
  module.def("set_passive_threads", detail::set_passive_threads);
}

}  // namespace cohort::python
