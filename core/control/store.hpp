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
  std::vector<Reader> set(const std::string& key, const std::string& value) {
    erase(key);
    values_.emplace(key, value);
    bytes_ += key.size() + value.size();
    auto waiting = readers_.extract(key);
    return waiting ? std::move(waiting.mapped()) : std::vector<Reader>();
  }

  /// The value, or null after noting that the reader waits for it.
  const std::string* get(const std::string& key, Reader reader) {
    if (const auto found = values_.find(key); found != values_.end()) return &found->second;
    readers_[key].push_back(reader);
    return nullptr;
  }

  void erase(const std::string& key) {
    if (const auto old = values_.extract(key)) bytes_ -= old.key().size() + old.mapped().size();
  }

  void erase_prefix(const std::string& prefix) {
    auto entry = values_.lower_bound(prefix);
    while (entry != values_.end() && entry->first.starts_with(prefix)) erase((entry++)->first);
  }

  [[nodiscard]] bool is_full() const { return bytes_ > capacity; }

 private:
  std::map<std::string, std::string> values_;
  std::map<std::string, std::vector<Reader>> readers_;
  std::size_t bytes_ = 0;
};

}  // namespace cohort::detail
