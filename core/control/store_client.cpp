#include "control/store_client.hpp"

#include <fmt/format.h>

namespace cohort::detail {

Client& StoreClient::client() const {
  if (!client_.has_started()) throw Error("there is no control plane outside a scope");
  return client_;
}

void StoreClient::set(std::string key, std::string value) const {
  client().send(Set{std::move(key), std::move(value)});
}

void StoreClient::erase(std::string key) const { client().send(Erase{std::move(key)}); }

std::uint64_t StoreClient::ask_for(const std::string& key) const {
  const std::uint64_t request = client().new_request();
  client_.send(Get{request, key});
  return request;
}

std::string StoreClient::await(std::uint64_t request) const {
  if (auto value = client_.await_reply(request, deadline_in(forever))) return std::move(*value);
  if (client_.failure().is_set()) client_.failure().get().raise();
  throw Error(describe_loss());
}

std::string StoreClient::get(const std::string& key) const { return await(ask_for(key)); }

std::optional<std::string> StoreClient::try_get(const std::string& key, Seconds timeout,
                                                const std::function<void()>& on_timeout) const {
  const std::uint64_t request = ask_for(key);
  while (true) {
    if (auto value = client_.await_reply(request, deadline_in(timeout))) return value;
    if (!on_timeout || client_.failure().is_set() || client_.has_server_left()) break;
    on_timeout();
  }
  client_.forget(request);
  return std::nullopt;
}

std::string StoreClient::fold(
    const std::string& name, int member, int size, std::string value,
    const std::function<void(std::string&, const std::string&)>& combine) const {
  if (size == 1) return value;
  const auto key = [&](int owner) { return fmt::format("{}/{}", name, owner); };
  if (member != 0) {
    // Asking first makes the server answer all members at once, before it hears of any failure.
    const std::uint64_t request = ask_for(key(0));
    set(key(member), std::move(value));
    return await(request);
  }
  for (int other = 1; other < size; ++other) combine(value, get(key(other)));
  set(key(0), value);
  return value;
}

std::string StoreClient::describe_loss() const {
  return fmt::format("rank {} has left its scope, and the job's store has gone with it",
                     client_.server_rank());
}

}  // namespace cohort::detail
