// A rank's access to the key-value store on the control plane's server.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "control/client.hpp"

namespace cohort::detail {

/// A cheap view of a `Client`. Its methods throw `Error` if that has not been started.
class StoreClient {
 public:
  explicit StoreClient(Client& client) : client_(client) {}

  /// These two do not wait for the server.
  void set(std::string key, std::string value) const;
  void erase(std::string key) const;

  /// Waits until the key exists. Throws if the job fails or the server goes away.
  [[nodiscard]] std::string get(const std::string& key) const;

  /// The same, but it returns nothing instead of throwing, and after `timeout`. If `on_timeout` is
  /// given, it calls that instead and waits again.
  [[nodiscard]] std::optional<std::string> try_get(
      const std::string& key, Seconds timeout, const std::function<void()>& on_timeout = {}) const;

  /// A collective among `size` members that give the same `name`. Member 0 folds the others' values
  /// into its own, and all get the result. Once one member has returned all will, even if that
  /// member fails the job at once. So start-up ends with such a call.
  std::string fold(const std::string& name, int member, int size, std::string value,
                   const std::function<void(std::string&, const std::string&)>& combine) const;

  /// Why `get` throws when the server has gone without a failure.
  [[nodiscard]] std::string describe_loss() const;

 private:
  [[nodiscard]] Client& client() const;
  [[nodiscard]] std::uint64_t ask_for(const std::string& key) const;
  [[nodiscard]] std::string await(std::uint64_t request) const;

  Client& client_;
};

}  // namespace cohort::detail
