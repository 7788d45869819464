// The stores outside cohort in which rank 0 can publish its address for the other ranks.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "os/socket.hpp"

namespace cohort::detail {

/// Holds one short text. Each call makes one attempt. If a later attempt may succeed, it returns
/// false or nothing and sets `reason`; if none can, it throws `Error`.
class AddressStore {
 public:
  explicit AddressStore(std::string name) : name_(std::move(name)) {}
  AddressStore(const AddressStore&) = delete;
  AddressStore& operator=(const AddressStore&) = delete;
  virtual ~AddressStore() = default;

  /// Replaces the text.
  virtual bool write(const std::string& text, Deadline deadline, std::string& reason) = 0;
  virtual std::optional<std::string> read(Deadline deadline, std::string& reason) = 0;

  /// For messages, such as "torchrun's store at n1:29500".
  [[nodiscard]] const std::string& name() const { return name_; }

 private:
  std::string name_;
};

/// A client of PyTorch's TCPStore, release 2.2 or later.
std::unique_ptr<AddressStore> torchrun_store(const Endpoint& server);

/// A client of the HTTP store that horovodrun serves in its Gloo mode.
std::unique_ptr<AddressStore> horovod_store(const Endpoint& server);

/// A file that all ranks can see. The object that wrote it removes it.
std::unique_ptr<AddressStore> shared_file(const std::string& path);

}  // namespace cohort::detail
