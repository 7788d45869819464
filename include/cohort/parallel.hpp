// Starting and ending a job. docs/getting-started.md shows each way.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "cohort/codec.hpp"
#include "cohort/options.hpp"
#include "cohort/worker.hpp"

namespace cohort {

/// The scope of a job. A process has at most one open at a time.
///
/// With `nproc_per_node`, each `run` spawns that many workers and this process only supervises.
/// Without it, the constructor joins the job that the launcher describes, or a world of one.
class COHORT_API Parallel {
 public:
  /// `backend` is a name, "auto", or the path of a plugin. Collective when it joins. Throws `Error`
  /// for bad options or a backend that cannot run, and `TimeoutError` if ranks are missing.
  explicit Parallel(const std::string& backend, const Options& options = {});
  Parallel(const Parallel&) = delete;
  Parallel& operator=(const Parallel&) = delete;

  /// Leaves as `finalize()` does, but prints what that would throw, and then the process exits
  /// with status 1 where it would with 0. During unwinding it fails the job instead, so that no
  /// other rank waits for this one.
  ~Parallel();

  /// Calls `fn(local_rank, args...)` on every rank, and returns all ranks' results in rank order,
  /// or nothing if `fn` returns void. Results need a `Codec`.
  ///
  /// Spawned workers are forks: they see captures, but their changes stay their own, and a failure
  /// is thrown here as `SpawnError`. In a joined job an exception from `fn` fails the job and
  /// passes through, and a failure that no call in `fn` has thrown is thrown here.
  template <class Fn, class... Args>
    requires std::is_invocable_v<Fn&, int, Args...>
  auto run(Fn&& fn, Args&&... args) {
    using Result = std::remove_cvref_t<std::invoke_result_t<Fn&, int, Args...>>;
    return run_as<Result>({}, {}, [&](int local_rank) {
      return std::invoke(fn, local_rank, std::forward<Args>(args)...);
    });
  }

  /// The same, but spawned workers are fresh copies of the program.
  template <class Result, class... Params, class... Args>
  auto run(const Worker<Result, Params...>& worker, Args&&... args) {
    typename Worker<Result, Params...>::Arguments arguments(std::forward<Args>(args)...);
    return run_as<Result>(worker.name_, detail::encode(arguments), [&](int local_rank) {
      const auto call = [&](auto&... values) { return worker.function_(local_rank, values...); };
      return std::apply(call, arguments);
    });
  }

 private:
  struct State;

  template <class Result, class Body>
  auto run_as(const std::string& worker, const std::string& arguments, const Body& body) {
    [[maybe_unused]] const std::vector<std::string> results = run_encoded(
        [&](int local_rank) { return detail::encode_result([&] { return body(local_rank); }); },
        !std::is_void_v<Result>, worker, arguments);
    if constexpr (!std::is_void_v<Result>)
      return detail::decode_each<detail::Owned<Result>>(results);
  }

  std::vector<std::string> run_encoded(const std::function<std::string(int)>& body, bool has_result,
                                       const std::string& worker, const std::string& arguments);

  std::unique_ptr<State> state_;
};

/// `Parallel(backend, options).run(fn, args...)`.
template <class Fn, class... Args>
auto spawn(const std::string& backend, Fn&& fn, const Options& options = {}, Args&&... args) {
  return Parallel(backend, options).run(std::forward<Fn>(fn), std::forward<Args>(args)...);
}

/// Joins a job as `Parallel` does, without a scope object. Collective. It never spawns.
COHORT_API void initialize(const std::string& backend, const Options& options = {});

/// Leaves the job that `initialize` joined, after pending operations. It waits for the other ranks
/// to leave too, at most for the timeout. Throws the job's failure if no call has thrown it yet.
/// Does nothing outside a job.
COHORT_API void finalize();

/// Whether this process is a rank of an open job.
[[nodiscard]] COHORT_API bool is_initialized() noexcept;

/// cohort ends a rank's process only where no exception can reach it: a backend does not return
/// after a failure or a timeout, or the process that started this one has gone. It calls `handler`
/// first, on a thread of its own, with the cause. The handler may print more or end the process in
/// its own way; it must not throw, block or call cohort. Returns the previous one, at first null.
using ForcedExitHandler = void (*)(const char* cause);
COHORT_API ForcedExitHandler set_forced_exit_handler(ForcedExitHandler handler) noexcept;

}  // namespace cohort
