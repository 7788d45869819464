// Gets the address of the control plane's server from rank 0 to the other ranks.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "launch/launch.hpp"
#include "os/socket.hpp"

namespace cohort::detail {

/// One scope's meeting. A process may hold several in a row, and so may a restarted job; none may
/// ever lead to an earlier one's server or to another job's. Both calls throw `Error`, or
/// `TimeoutError` with the missing ranks where they are known. Rank 0 keeps it until all ranks
/// have joined.
class Rendezvous {
 public:
  virtual ~Rendezvous() = default;

  /// On rank 0: listens, and makes the address known. A one-node job listens on loopback or on a
  /// private socket only.
  virtual Fd listen(Deadline deadline) = 0;

  /// On the other ranks: where rank 0 listens, or will. The caller connects, with retries, and
  /// calls this again before each one, so it should be cheap when the answer cannot change.
  virtual Endpoint locate(Deadline deadline) = 0;

  /// After either call: a random name for this meeting, or nothing where the address is fixed. A
  /// store or a file may still hold an earlier meeting's address, at which anything may listen by
  /// now. So a rank presents this name, and a server that has another tells it to try again.
  [[nodiscard]] virtual std::string id() const { return {}; }

  /// Whether rank 0's socket was open before any rank started, so that a refusal means it has gone.
  [[nodiscard]] virtual bool listens_from_the_start() const { return false; }

  /// How the ranks meet, as a phrase: "at 10.0.0.1:29500", "through torchrun's store at ...".
  [[nodiscard]] virtual std::string describe() const = 0;
};

/// Collective: rank 0's text, carried by a backend that has its own world (MPI). Throws `Error`
/// if there is no such backend.
using ShareText = std::function<std::string(const std::string& text)>;

/// The meeting for a job of several ranks. It does not communicate. With `prefer_share`, the
/// backend's own world is already running, and `share` is the way whatever the launcher.
std::unique_ptr<Rendezvous> make_rendezvous(const Launch& launch, const Settings& settings,
                                            const Environment& environment, ShareText share,
                                            bool prefer_share);

/// What a rank must present to be admitted: the `token` setting, or else the job's id.
std::string admission_token(const Launch& launch, const Settings& settings);

/// The numeric address that this rank's data transport should use: that of the interface chosen by
/// the `interface` setting, GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME, or else `toward_master`.
/// That is this end of the connection to rank 0 or, on rank 0, the address at which another node
/// reached it. A one-node job gets loopback.
std::string data_address(const Settings& settings, const Environment& environment, bool one_node,
                         const std::string& toward_master);

}  // namespace cohort::detail
