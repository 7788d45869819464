// The one scope that a process may have open, and what becomes of it when the process ends.
#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "group/access.hpp"
#include "launch/rendezvous.hpp"
#include "scope/exit.hpp"

namespace cohort::detail {

[[nodiscard]] bool is_scope_open() noexcept;

/// The open scope's world or, outside any scope, a world of one.
const Communicator& current_communicator();

/// Throws `Error` if this process is a rank of an open job.
void refuse_nested_scope();

/// Joins a job and makes its world the current one. See `join_job`.
std::shared_ptr<Group> open_scope(const std::string& backend, const Settings& settings,
                                  const Launch& launch, std::unique_ptr<Rendezvous> rendezvous);

/// Closes the world and ends the scope, unless that has been done.
void close_scope(Group& world) noexcept;

/// The same for a destructor: it prints a failure that no call has thrown, and keeps the process
/// from ending with status 0. While `unwinding`, it fails the job first.
void close_scope_quietly(Group& world, bool unwinding) noexcept;

/// The open scope's world, or null.
std::shared_ptr<Group> current_world();

/// Runs a user's function. If it throws, the other ranks hear of it before anything is closed.
std::string run_in_scope(Group& world, const std::function<std::string()>& body);

/// Collective: what each rank's function returned.
std::vector<std::string> gather_results(Group& world, const std::string& result);

/// A rank's exception as a job's failure.
Failure blame_exception(int rank, const std::exception_ptr& exception);

}  // namespace cohort::detail
