// Opens the sockets with which a process applies to an elastic job, and describes it to that job.
#pragma once

#include <memory>
#include <string>

#include "launch/rendezvous.hpp"
#include "membership/agent.hpp"

namespace cohort::detail {

/// Whether the settings or the launcher make the job elastic. Throws `Error` if they ask for
/// what it cannot be.
bool is_elastic(const Settings& settings, const Launch& launch);

/// The same for all processes of this node, and for no others.
std::string name_node(const Launch& launch);

/// All that a `membership::Agent` is made from.
struct ApplicationSetup {
  membership::Config config;
  membership::Agent::Network network;
  Fd server_listener;  ///< At `config.self.server`.
};

/// Finds the job's door, which is where its rendezvous leads.
class Doorway {
 public:
  /// It borrows both. Throws `Error` if the launcher leaves no way to find the job.
  Doorway(const Settings& settings, const Launch& launch);

  /// Throws `Error`, or `TimeoutError` at the deadline.
  [[nodiscard]] ApplicationSetup prepare(std::string terms, Deadline deadline);

  /// Whether the address that `prepare` found has been replaced, since it was an earlier job's.
  [[nodiscard]] bool has_moved(Deadline deadline);

  /// Whether nothing but the door leads to the job, and its address cannot change.
  [[nodiscard]] bool is_only_way() const;

  /// A phrase for messages: "at 10.0.0.1:29500".
  [[nodiscard]] std::string describe() const;

 private:
  [[nodiscard]] Endpoint locate(Deadline deadline, Fd& open_door);
  [[nodiscard]] std::string resolve(Deadline deadline) const;
  [[nodiscard]] membership::Config describe_process(std::string terms) const;

  const Settings& settings_;
  const Launch& launch_;
  std::unique_ptr<Rendezvous> rendezvous_;
  Endpoint located_;
};

}  // namespace cohort::detail
