#include "control/hub.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "control/report.hpp"
#include "os/text.hpp"

namespace cohort::detail {
namespace {

// How long a connection may stay unauthenticated: usually, and when descriptors have run out.
constexpr std::chrono::seconds hello_timeout{10};
constexpr std::chrono::milliseconds short_hello_timeout{500};

}  // namespace

// Connections.

void Hub::connected(ConnectionId connection, std::string local_address, bool is_observer,
                    Deadline now) {
  peers_[connection] = {-1, is_observer, std::move(local_address), now};
  unauthenticated_.insert(connection);
  limit_unauthenticated();
}

void Hub::received(ConnectionId connection, std::string_view body, Deadline now) {
  const auto peer = peers_.find(connection);
  if (peer == peers_.end()) return;
  const int rank = peer->second.rank;
  const bool is_observer = peer->second.is_observer;
  const auto dispatch = [&]<class T>(T& message) {
    if constexpr (std::is_same_v<T, Hello>) {
      if (rank >= 0 || is_observer) return false;
      admit(connection, std::move(message));
      return true;
    } else if constexpr (std::is_same_v<T, Inquiry>) {
      const bool may_ask = rank >= 0 || (is_observer && message.reason == Inquiry::Reason::report);
      return may_ask && open_inquiry(connection, rank, message, now);
    } else if constexpr (requires { handle(rank, message); }) {
      return rank >= 0 && handle(rank, message);
    } else {
      return false;
    }
  };
  auto message = decode_message(body);
  if (!message || !std::visit(dispatch, *message)) {
    if (rank >= 0) {
      fail(Failure{Failure::Kind::peer, rank,
                   fmt::format("rank {} sent a malformed control message", rank)});
    }
    drop(connection);
  }
  if (!inquiries_.empty()) tick(now);
}

void Hub::disconnected(ConnectionId connection) {
  const auto peer = peers_.extract(connection);
  unauthenticated_.erase(connection);
  if (!peer || peer.mapped().rank < 0) return;
  const int rank = peer.mapped().rank;
  ranks_[rank].connection.reset();
  inquiries_.stop_awaiting(rank);
  if (ranks_[rank].left) return;
  fail(Failure::loss(rank, fmt::format("rank {} died or lost its connection [host {}]{}", rank,
                                       ranks_[rank].hostname, name_last_call(ranks_[rank]))));
}

void Hub::tick(Deadline now) {
  while (drop_unauthenticated_before(now - hello_timeout)) continue;
  while (const auto asked = inquiries_.take_ready(now)) conclude(*asked);
  if (failure_) return;
  if (const auto poll = inquiries_.look_for_deadlock(now)) send_to_all(*poll);
}

// A rank whose connection is dropped before its `Hello` has been read tries again.
void Hub::limit_unauthenticated() {
  while (unauthenticated_.size() > roster_.missing() + admission_.spare_connections) {
    drop(*unauthenticated_.begin());
  }
}

// Drops the oldest unauthenticated connection if it was made before `time`, and says whether it
// did.
bool Hub::drop_unauthenticated_before(Deadline time) {
  if (unauthenticated_.empty() || peers_.at(*unauthenticated_.begin()).since >= time) return false;
  drop(*unauthenticated_.begin());
  return true;
}

void Hub::out_of_descriptors(const std::string& cause, Deadline now) {
  if (!unauthenticated_.empty()) {
    drop_unauthenticated_before(now - short_hello_timeout);
    return;
  }
  // The server rank needs no new descriptor, and may be the only one that is still missing.
  const int server = admission_.server_rank;
  if (roster_.missing() == 0 || !ranks_[server].arrived) return;
  fail(Failure{
      Failure::Kind::other, server,
      fmt::format("rank {} has too many open files to admit more than {} of the {} ranks: {}",
                  server, ranks_.size() - roster_.missing(), ranks_.size(), cause)});
}

void Hub::set_silences(std::map<ConnectionId, Seconds> silences) {
  silences_ = std::move(silences);
  for (const auto& [connection, silence] : silences_) {
    if (silence < admission_.node_timeout) continue;
    if (!failure_ && staying_rank_on(connection) >= 0) fail(find_unreachable());
    drop(connection);
  }
}

// Returns -1 if the connection is not a rank's, or its rank has left.
int Hub::staying_rank_on(ConnectionId connection) const {
  const auto peer = peers_.find(connection);
  const int rank = peer != peers_.end() ? peer->second.rank : -1;
  return rank >= 0 && !ranks_[rank].left ? rank : -1;
}

// The ranks behind one broken link fell silent at different times, so this names all that have.
std::optional<Failure> Hub::find_unreachable() const {
  std::vector<int> lost;
  Seconds longest{0};
  for (const auto& [connection, silence] : silences_) {
    if (staying_rank_on(connection) < 0) continue;
    lost.push_back(staying_rank_on(connection));
    longest = std::max(longest, silence);
  }
  if (lost.empty()) return std::nullopt;
  std::ranges::sort(lost);
  constexpr std::size_t most_shown = 12;
  std::vector<std::string> names;
  for (const int rank : lost) {
    const std::string& name = ranks_[rank].hostname;
    if (names.size() < most_shown && std::ranges::count(names, name) == 0) names.push_back(name);
  }
  return explain_unreachable(lost, join(names, ", "), std::min(longest, admission_.node_timeout));
}

void Hub::shut_down() {
  if (!failure_) send_to_all(ServerLeft{});
}

// Messages.

void Hub::admit(ConnectionId connection, Hello hello) {
  const auto turn_away = [&](const Message& answer) {
    output_.send({connection}, encode_message(answer));
    drop(connection);
  };
  if (const auto refusal = roster_.find_refusal(hello, failure_.has_value()))
    return turn_away(*refusal);
  fail(roster_.find_conflict(hello));
  const int rank = hello.rank;
  roster_.add(std::move(hello), peers_.at(connection).local_address);
  if (failure_) return turn_away(Failed{*failure_});

  peers_.at(connection).rank = rank;
  ranks_[rank].connection = connection;
  unauthenticated_.erase(connection);
  send(rank, Admitted{});
  limit_unauthenticated();
  if (roster_.missing() != 0) return;
  if (admission_.shares_listener) output_.stop_admitting();
  send_to_all(Welcome{roster_.make_membership()});
}

bool Hub::handle(int rank, const Set& set) {
  for (const Store::Reader& reader : store_.set(set.key, set.value)) {
    send(reader.rank, Reply{reader.request, set.value});
  }
  if (store_.is_full()) {
    store_.erase(set.key);
    fail(Failure{
        Failure::Kind::other, rank,
        fmt::format("rank {} filled the job's store beyond {} bytes", rank, Store::capacity)});
  }
  return true;
}

bool Hub::handle(int rank, const Get& get) {
  const std::string* value = store_.get(get.key, {rank, get.request});
  if (value != nullptr) send(rank, Reply{get.request, *value});
  return true;
}

bool Hub::handle(int /*rank*/, const Erase& erase) {
  store_.erase(erase.key);
  return true;
}

bool Hub::handle(int rank, const PassReport& report) {
  for (std::string& text : epochs_.add(rank, report)) send(rank, Warning{std::move(text)});
  return true;
}

bool Hub::handle(int rank, const Ring& ring) {
  if (ring.peer < 0 || ring.peer >= admission_.world_size) return false;
  send(ring.peer, Ring{rank, ring.group, ring.messages});
  return true;
}

bool Hub::handle(int /*rank*/, const Failed& failed) {
  fail(failed.failure);
  return true;
}

bool Hub::is_valid(const CallWait& wait) const {
  const auto is_rank = [&](int rank) { return rank >= 0 && rank < admission_.world_size; };
  return (wait.peer == -1 || is_rank(wait.peer)) && std::ranges::all_of(wait.members, is_rank);
}

bool Hub::handle(int rank, Status& status) {
  const auto valid = [this](const CallWait& wait) { return is_valid(wait); };
  if (!std::ranges::all_of(status.waits, valid) ||
      !std::ranges::all_of(status.blocked.coordinators, valid, &CoordinatorWait::wait)) {
    return false;
  }
  RankView& view = ranks_[rank];
  for (History& history : status.changed) view.histories[history.group] = std::move(history.calls);
  view.waits = std::move(status.waits);
  // Only the answer to a poll has the details, so they are kept while the rank stays blocked.
  if (status.poll != 0 || status.blocked.seconds == 0 || view.blocked.seconds == 0) {
    view.blocked = std::move(status.blocked);
  }
  inquiries_.note_answer(rank, status.poll);
  for (const CallWait& wait : view.waits) fail(closings_.find_early_leaver(rank, wait, ranks_));
  return true;
}

bool Hub::handle(int rank, const Close& close) {
  RankView& view = ranks_[rank];
  if (close.group == world_id) {
    view.left = true;
    for (std::string& text : epochs_.leave(rank)) send(rank, Warning{std::move(text)});
  } else {
    view.histories.erase(close.group);
  }
  std::erase_if(view.waits, [&](const CallWait& wait) { return wait.group == close.group; });
  closings_.add(rank, close);
  for (int other = 0; other < admission_.world_size; ++other) {
    for (const CallWait& wait : ranks_[other].waits)
      fail(closings_.find_early_leaver(other, wait, ranks_));
  }

  const Closings::ClosesByRank closes = closings_.take_if_complete(close);
  if (closes.empty()) return true;
  fail(Closings::find_unreceived(closes));
  store_.erase_prefix(close.group + '/');
  if (close.group == world_id) output_.finished();
  for (const auto& [member, its_close] : closes) send(member, Reply{its_close.request});
  return true;
}

bool Hub::open_inquiry(ConnectionId from, int rank, const Inquiry& inquiry, Deadline now) {
  using enum Inquiry::Reason;
  if (!is_valid(inquiry.wait) || inquiry.reason > transport || inquiry.reason == deadlock)
    return false;
  if (inquiry.reason != report) {
    fail(closings_.find_early_leaver(rank, inquiry.wait, ranks_));
    if (failure_) return true;
  }
  // The reply tells a stalled rank that the server is not what has stopped.
  if (inquiry.reason == stall) send(rank, Reply{inquiry.request});
  if (const auto poll = inquiries_.open({from, rank, inquiry}, now)) send_to_all(*poll);
  return true;
}

void Hub::conclude(const Inquiries::Open& asked) {
  const Inquiry& inquiry = asked.inquiry;
  if (inquiry.reason == Inquiry::Reason::report) {
    const std::string cause = failure_ ? "\nit has failed: " + failure_->message : "";
    output_.send({asked.from},
                 encode_message(Reply{inquiry.request, describe_job(ranks_) + cause}));
    return;
  }
  // A backend may give up on a lost node sooner than the control plane does.
  if (inquiry.reason == Inquiry::Reason::transport) fail(find_unreachable());
  if (failure_) return;
  const Inquiries::Verdict verdict = inquiries_.judge(asked);
  fail(verdict.failure);
  if (verdict.warning) send(verdict.warning->first, verdict.warning->second);
  if (verdict.lets_rank_leave) send(asked.rank, Reply{inquiry.request});
}

// Output.

void Hub::fail(const std::optional<Failure>& failure) {
  if (!failure || failure_) return;
  failure_ = failure;
  if (admission_.shares_listener) output_.stop_admitting();
  output_.failed(*failure);
  send_to_all(Failed{*failure});
}

void Hub::drop(ConnectionId connection) {
  output_.drop(connection);
  disconnected(connection);
}

void Hub::send(int rank, const Message& message) {
  if (const auto to = ranks_[rank].connection) output_.send({*to}, encode_message(message));
}

// The server rank comes last, since it may end the process as soon as it has the message.
void Hub::send_to_all(const Message& message) {
  std::vector<ConnectionId> to;
  for (int step = admission_.world_size - 1; step >= 0; --step) {
    const RankView& rank = ranks_[(admission_.server_rank + step) % admission_.world_size];
    if (rank.connection) to.push_back(*rank.connection);
  }
  output_.send(to, encode_message(message));
}

}  // namespace cohort::detail
