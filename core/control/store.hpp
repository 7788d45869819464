// The job's key-value store, as the control plane's server keeps it.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace cohort::detail {

class Store {
 public:
  /// The most bytes in all keys and values together.
  static constexpr std::size_t capacity = std::size_t{1} << 30U;

  /// A `Get` that waits for its key.
  struct Reader {
    int rank;
    std::uint64_t request;
  };

  /// Returns the readers that were waiting for the key.
  std::vector<Reader> set(const std::string& key, const std::string& value);

  /// The value, or null after noting that the reader waits for it.
  const std::string* get(const std::string& key, Reader reader);

  void erase(const std::string& key);
  void erase_prefix(const std::string& prefix);

  [[nodiscard]] bool is_full() const { return bytes_ > capacity; }

 private:
  std::map<std::string, std::string> values_;
  std::map<std::string, std::vector<Reader>> readers_;
  std::size_t bytes_ = 0;
};

}  // namespace cohort::detail
