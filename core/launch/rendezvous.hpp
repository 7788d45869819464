// Gets the address of the control plane's server from rank 0 to the other ranks.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "cohort/key_value_store.hpp"
#include "launch/launch.hpp"
#include "os/socket.hpp"

namespace cohort::detail {

/// How the ranks of one scope find the server. A process may open several scopes in a row, and so
/// may a restarted job; a rendezvous must never lead to an earlier scope's server, or to another
/// job's. `listen` and `locate` throw `Error` or `TimeoutError`. Rank 0 keeps this object until all
/// ranks have joined.
class Rendezvous {
 public:
  virtual ~Rendezvous() = default;

  /// On rank 0: listens, and makes the address known. A one-node job listens on loopback or on a
  /// private socket only.
  virtual Fd listen(Deadline deadline) = 0;

  /// On the other ranks: where rank 0 listens, or will. The caller connects, with retries, and
  /// calls this again before each one, so it should be cheap when the answer cannot change.
  virtual Endpoint locate(Deadline deadline) = 0;

  /// After either call: a random name for this rendezvous, or nothing if the address is fixed. A
  /// store or a file may still hold an earlier address, at which anything may listen by now. So a
  /// rank presents this name, and a server that has another name tells it to try again.
  [[nodiscard]] virtual std::string id() const { return {}; }

  /// Whether rank 0's socket was open before any rank started, so that a refused connection
  /// means that rank 0 has gone.
  [[nodiscard]] virtual bool listens_from_the_start() const { return false; }

  /// If every rank can work out the address for itself: what `listen` would listen on.
  [[nodiscard]] virtual std::optional<Endpoint> fixed_listener() const { return std::nullopt; }

  /// Throws if there is no point in waiting longer for the server. The caller calls it often.
  virtual void check() const {}

  /// A phrase for messages: "at 10.0.0.1:29500", "through torchrun's store at ...".
  [[nodiscard]] virtual std::string describe() const = 0;
};

std::unique_ptr<Rendezvous> make_fixed_rendezvous(Endpoint address, bool on_every_interface);

/// Through a store of the application's, which it borrows. Null for a job of one rank.
std::unique_ptr<Rendezvous> make_store_rendezvous(KeyValueStore& store, const Launch& launch,
                                                  const Settings& settings);

/// A collective call that returns rank 0's text on every rank, by way of MPI. It throws `Error` if
/// no MPI backend can run.
using BroadcastText = std::function<std::string(const std::string& text)>;

/// Chooses the rendezvous for a job of several ranks, without communicating. `broadcast` is the
/// last resort, unless `mpi_is_running`, in which case it is used whatever the launcher.
std::unique_ptr<Rendezvous> make_rendezvous(const Launch& launch, const Settings& settings,
                                            const Environment& environment, BroadcastText broadcast,
                                            bool mpi_is_running);

/// What a rank must prove to be admitted: the `token` setting, or else the job's id.
std::string admission_token(const Launch& launch, const Settings& settings);

}  // namespace cohort::detail
