// Starts and ends a job. docs/getting-started.md shows each way to do so.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "cohort/codec.hpp"
#include "cohort/key_value_store.hpp"
#include "cohort/options.hpp"
#include "cohort/worker.hpp"

namespace cohort {

/// The scope of a job: the time during which this process is one of its ranks, or spawns them. A
/// process has at most one scope open at a time.
///
/// With `nproc_per_node`, each `run` spawns that many workers and this process only supervises
/// them. Without it, the constructor joins the job that the launcher describes. If there is no
/// launcher either, this process is the only rank.
class COHORT_API Parallel {
 public:
  /// `backend` is a name, "auto", or the path of a plugin. Collective when it joins. Throws `Error`
  /// for bad options or a backend that cannot run, and `TimeoutError` if ranks are missing.
  explicit Parallel(const std::string& backend, const Options& options = {});
  /// Collective. Joins a job as `rank` of `world_size`, whatever a launcher says. The ranks find
  /// each other through `store`, so no port has to be agreed on. The options that spawn or give an
  /// address have no effect, and the job cannot be elastic. Throws as above.
  Parallel(const std::string& backend, KeyValueStore& store, int rank, int world_size,
           const Options& options = {});
  Parallel(const Parallel&) = delete;
  Parallel& operator=(const Parallel&) = delete;

  /// Leaves the job as `finalize()` does. It prints an error instead of throwing it, and the
  /// process then exits with status 1 instead of 0. During stack unwinding it fails the job, so
  /// that no other rank waits for this one.
  ~Parallel();

  /// Calls `fn(local_rank, args...)` on every rank, and returns all ranks' results in rank order,
  /// or nothing if `fn` returns void. Results need a `Codec`.
  ///
  /// Spawned workers are forks: they see what `fn` captures, but this process does not see their
  /// changes, and a failure is thrown here as `SpawnError`. In a joined job every rank calls `run`.
  /// An exception from `fn` then fails the job and propagates, and if the job has failed without
  /// any call in `fn` throwing, that failure is thrown here.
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

/// Short for `Parallel(backend, options).run(fn, args...)`, and throws as those do.
template <class Fn, class... Args>
auto spawn(const std::string& backend, Fn&& fn, const Options& options = {}, Args&&... args) {
  return Parallel(backend, options).run(std::forward<Fn>(fn), std::forward<Args>(args)...);
}

/// Collective. Joins a job and throws as `Parallel`'s constructor does, but the scope lasts until
/// `finalize`. It never spawns.
COHORT_API void initialize(const std::string& backend, const Options& options = {});

/// Collective. Leaves the job that `initialize` has joined, after its pending operations. It waits
/// for the other ranks to leave too, at most for the timeout. Throws the job's failure if no call
/// has thrown it yet. Does nothing outside a job.
COHORT_API void finalize();

/// Not collective, and any thread may call it. Fails the open job: every rank's calls, those in
/// progress too, throw a `PeerError` that names this rank and `reason`. It also ends a start-up
/// that is waiting for other ranks, unless that is MPI's or an elastic job's. Otherwise it does
/// nothing.
COHORT_API void abort_job(const std::string& reason);

/// Whether this process is a rank of an open job.
[[nodiscard]] COHORT_API bool is_initialized() noexcept;

/// See `set_forced_exit_handler`.
using ForcedExitHandler = void (*)(const char* cause);

/// Sets a function that cohort calls, with the cause and on a thread of its own, before it ends a
/// rank's process because no exception can reach it, as when a backend does not return after a
/// failure. docs/failures.md lists the cases. The handler may print more or end the process in its
/// own way; it must not throw, block or call cohort. Returns the previous one, at first null.
COHORT_API ForcedExitHandler set_forced_exit_handler(ForcedExitHandler handler) noexcept;

}  // namespace cohort
