// A store that the application has already, through which the ranks of a job can find each other.
#pragma once

#include <optional>
#include <string>

#include "cohort/constants.h"

namespace cohort {

/// Any table that all ranks share, such as PyTorch's store, etcd or Redis. cohort uses one short
/// entry of it, only while the scope opens and only on the thread that opens it. Jobs that start at
/// the same time need separate tables, or a prefix each. An exception passes through to the caller.
class COHORT_API KeyValueStore {
 public:
  virtual ~KeyValueStore() = default;

  /// Stores the value, in place of any earlier one.
  virtual void set(const std::string& key, const std::string& value) = 0;
  /// The value, or nothing if the key has none. It must not wait for the key.
  [[nodiscard]] virtual std::optional<std::string> get(const std::string& key) = 0;
};

}  // namespace cohort
