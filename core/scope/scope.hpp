// The one scope that a process may have open, and what becomes of it when the process ends.
#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <list>
#include <memory>
#include <string>
#include <vector>

#include "group/access.hpp"
#include "launch/rendezvous.hpp"
#include "scope/exit.hpp"
#include "scope/generations.hpp"

namespace cohort::detail {

[[nodiscard]] bool is_scope_open() noexcept;

/// This process's world rank, if a scope is open. Any thread may ask, even while that one ends.
[[nodiscard]] std::optional<int> rank_in_open_scope() noexcept;

/// The open scope's world or, outside any scope, a world of one.
const Communicator& current_communicator();

/// Throws `Error` if this process is a rank of an open job.
void refuse_nested_scope();

/// The time for which this process is a rank of a job. In an elastic job, its world changes.
class Scope : public std::enable_shared_from_this<Scope> {
 public:
  /// Joins a job and makes its world the current one. See `join_job`.
  static std::shared_ptr<Scope> open(const std::string& backend, const Settings& settings,
                                     const Launch& launch, std::unique_ptr<Rendezvous> rendezvous);

  /// The current world, or the last one.
  [[nodiscard]] Group& world() const { return *world_; }
  /// Null unless the job is elastic.
  [[nodiscard]] Generations* generations() const { return generations_.get(); }

  /// Runs a user's function. If it throws, the other ranks hear of it before anything is closed.
  std::string run(const std::function<std::string()>& body);

  /// Collective: what each rank's function returned.
  std::vector<std::string> gather_results(const std::string& result);

  /// Throws a failure that no call has thrown, unless the job has survived it.
  void raise_if_untold();

  /// Closes the world and ends the scope, unless that has been done.
  void close() noexcept;

  /// The same for a destructor: it prints a failure that no call has thrown, and keeps the process
  /// from ending with status 0. While `unwinding`, it fails the job first.
  void close_quietly(bool unwinding) noexcept;

  /// Fails the job, unless it has failed or this rank has left it.
  void fail(Failure failure);

  /// For a process that is ending, and whose calls cannot be unwound: fails the job, and does not
  /// close the scope.
  void fail_and_disconnect(const Failure& failure);

  /// See `Group::abandon_in_child`.
  void abandon_in_child() noexcept;

 private:
  void publish(const std::shared_ptr<Group>& world);

  std::atomic<Group*> world_ = nullptr;
  /// Of every world that it has had, so that a thread that is late gets an error rather than a
  /// dangling handle.
  std::list<Communicator> handles_;
  std::unique_ptr<Generations> generations_;
};

/// The open scope, or null.
std::shared_ptr<Scope> current_scope();

/// A rank's exception as a job's failure.
Failure blame_exception(int rank, const std::exception_ptr& exception);

}  // namespace cohort::detail
