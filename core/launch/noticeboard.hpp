// The places outside cohort where rank 0 can leave a short text for the other ranks.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "os/socket.hpp"

namespace cohort::detail {

/// The most bytes in a notice. Anything longer is not ours.
inline constexpr std::size_t notice_limit = 4096;

/// Holds one notice. A call makes one attempt; where another may do better, it returns nothing and
/// sets `reason`. What cannot get better is an `Error`.
class Noticeboard {
 public:
  virtual ~Noticeboard() = default;

  /// Replaces the notice.
  virtual bool post(const std::string& notice, Deadline deadline, std::string& reason) = 0;
  virtual std::optional<std::string> read(Deadline deadline, std::string& reason) = 0;

  /// Such as "torchrun's store at n1:29500".
  [[nodiscard]] virtual std::string name() const = 0;
};

/// A client of PyTorch's TCPStore, release 2.2 or later.
std::unique_ptr<Noticeboard> torchrun_store(Endpoint server);

/// A client of the HTTP store that horovodrun serves in its Gloo mode.
std::unique_ptr<Noticeboard> horovod_store(Endpoint server);

/// A file that all ranks can see. The object that posted it removes it.
std::unique_ptr<Noticeboard> shared_file(std::string path);

}  // namespace cohort::detail
