// The stores outside cohort in which rank 0 can publish its address for the other ranks.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "os/socket.hpp"

namespace cohort::detail {

/// Holds one short text.
class AddressStore {
 public:
  explicit AddressStore(std::string name) : name(std::move(name)) {}
  virtual ~AddressStore() = default;

  /// Stores `text` unless it is empty, and returns what the store then holds. It makes one attempt.
  /// If a later one may succeed, it returns nothing and sets `reason`; if none can, it throws.
  virtual std::optional<std::string> exchange(const std::string& text, Deadline deadline,
                                              std::string& reason) = 0;

  const std::string name;  ///< For messages, such as "torchrun's store at n1:29500".
};

/// A client of PyTorch's TCPStore, release 2.2 or later.
std::unique_ptr<AddressStore> torchrun_store(const Endpoint& server);

/// A client of the HTTP store that horovodrun serves in its Gloo mode.
std::unique_ptr<AddressStore> horovod_store(const Endpoint& server);

/// A file that all ranks can see. The object that wrote it removes it.
std::unique_ptr<AddressStore> shared_file(const std::string& path);

}  // namespace cohort::detail
