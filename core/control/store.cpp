#include "control/store.hpp"

namespace cohort::detail {

std::vector<Store::Reader> Store::set(const std::string& key, const std::string& value) {
  erase(key);
  values_.emplace(key, value);
  bytes_ += key.size() + value.size();
  auto waiting = readers_.extract(key);
  return waiting ? std::move(waiting.mapped()) : std::vector<Reader>();
}

const std::string* Store::get(const std::string& key, Reader reader) {
  if (const auto found = values_.find(key); found != values_.end()) return &found->second;
  readers_[key].push_back(reader);
  return nullptr;
}

void Store::erase(const std::string& key) {
  if (const auto old = values_.extract(key)) bytes_ -= old.key().size() + old.mapped().size();
}

void Store::erase_prefix(const std::string& prefix) {
  auto entry = values_.lower_bound(prefix);
  while (entry != values_.end() && entry->first.starts_with(prefix)) erase((entry++)->first);
}

}  // namespace cohort::detail
