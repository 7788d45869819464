#include "control/hub.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "os/text.hpp"

namespace cohort::detail {
namespace {

using namespace std::chrono_literals;
using Reason = Inquiry::Reason;

// Who asks, where the server asks by itself.
constexpr int no_rank = -1;

constexpr auto hello_patience = 10s;
constexpr auto answer_patience = 500ms;

// Takes the same time wherever the first difference is.
bool same_secret(std::string_view given, std::string_view expected) {
  unsigned difference = given.size() == expected.size() ? 0 : 1;
  for (std::size_t i = 0; i < std::min(given.size(), expected.size()); ++i) {
    difference |= static_cast<unsigned char>(given[i] ^ expected[i]);
  }
  return difference == 0;
}

Traffic traffic_with(const Close& close, int peer) {
  for (const Traffic& traffic : close.traffic) {
    if (traffic.peer == peer) return traffic;
  }
  return {};
}

}  // namespace

Hub::Hub(Admission admission, Output& output)
    : admission_(std::move(admission)),
      output_(output),
      members_(admission_.world_size),
      views_(admission_.world_size) {}

void Hub::connected(Connection connection, std::string local_address, bool observer, Deadline now) {
  peers_[connection] = {-1, observer, std::move(local_address), now};
  strangers_.insert(connection);
  limit_strangers();
}

void Hub::connected_to_own_rank(Connection connection) { peers_[connection] = {}; }

// A rank whose connection is dropped before its hello has been read tries again.
void Hub::limit_strangers() {
  while (strangers_.size() > size() - arrived_ + admission_.spare_strangers) {
    drop(*strangers_.begin());
  }
}

std::size_t Hub::limit_for(Connection connection) const {
  return strangers_.contains(connection) ? hello_limit : frame_limit;
}

void Hub::received(Connection connection, std::string_view body, Deadline now) {
  const auto peer = peers_.find(connection);
  if (peer == peers_.end()) return;
  const int rank = peer->second.rank;
  const bool observer = peer->second.observer;
  const auto dispatch = [&]<class T>(T& message) {
    if constexpr (std::is_same_v<T, Hello>) {
      if (rank >= 0 || observer) return false;
      greet(connection, std::move(message));
      return true;
    } else if constexpr (std::is_same_v<T, Inquiry>) {
      const bool allowed = rank >= 0 || (observer && message.reason == Reason::report);
      return allowed && open_inquiry(connection, rank, message, now);
    } else if constexpr (requires { handle(rank, message); }) {
      return rank >= 0 && handle(rank, message);
    } else {
      return false;
    }
  };
  auto message = decode_message(body);
  if (!message || !std::visit(dispatch, *message)) {
    if (rank >= 0) {
      fail({Failure::Kind::peer, rank,
            fmt::format("rank {} sent a malformed control message", rank)});
    }
    drop(connection);
  }
  if (!inquiries_.empty()) tick(now);
}

void Hub::disconnected(Connection connection) {
  const auto peer = peers_.extract(connection);
  strangers_.erase(connection);
  if (!peer || peer.mapped().rank < 0) return;
  const int rank = peer.mapped().rank;
  members_[rank].connection.reset();
  if (members_[rank].answered_poll != poll_) --awaited_answers_;
  if (views_[rank].left) return;
  fail({Failure::Kind::peer, rank,
        fmt::format("rank {} died or lost its connection [host {}]{}", rank, views_[rank].host,
                    name_last_call(views_[rank]))});
}

void Hub::tick(Deadline now) {
  while (!strangers_.empty() && now > peers_.at(*strangers_.begin()).since + hello_patience) {
    drop(*strangers_.begin());
  }
  while (!inquiries_.empty() &&
         (now >= inquiries_.front().due || is_answered(inquiries_.front()))) {
    const OpenInquiry open = std::move(inquiries_.front());
    inquiries_.erase(inquiries_.begin());
    conclude(open);
  }
  if (!failure_ && inquiries_.empty() && deadlocks_.wants_poll(views_, now)) {
    poll_for(0, no_rank, {Reason::deadlock}, now);
  }
}

void Hub::unheard(std::map<Connection, Seconds> silences) {
  silences_ = std::move(silences);
  std::vector<Connection> overdue;
  for (const auto& [connection, silence] : silences_) {
    if (silence >= admission_.node_timeout) overdue.push_back(connection);
  }
  const auto is_needed = [&](Connection connection) {
    const auto peer = peers_.find(connection);
    return peer != peers_.end() && peer->second.rank >= 0 && !views_[peer->second.rank].left;
  };
  if (std::any_of(overdue.begin(), overdue.end(), is_needed)) fail_for_unreachable_nodes();
  for (const Connection connection : overdue) drop(connection);
}

// The ranks behind one cut were last heard at different times, so all that are silent are named.
void Hub::fail_for_unreachable_nodes() {
  std::vector<int> lost;
  Seconds longest{0};
  for (const auto& [connection, silence] : silences_) {
    const auto peer = peers_.find(connection);
    if (peer == peers_.end() || peer->second.rank < 0 || views_[peer->second.rank].left) continue;
    lost.push_back(peer->second.rank);
    longest = std::max(longest, silence);
  }
  if (lost.empty()) return;
  std::sort(lost.begin(), lost.end());
  constexpr std::size_t most_hosts = 12;
  std::vector<std::string> hosts;
  for (const int rank : lost) {
    const std::string& host = views_[rank].host;
    if (hosts.size() < most_hosts && std::ranges::count(hosts, host) == 0) hosts.push_back(host);
  }
  fail(explain_unreachable(lost, join(hosts, ", "), std::min(longest, admission_.node_timeout)));
}

void Hub::out_of_descriptors(const std::string& cause, Deadline now) {
  if (!strangers_.empty()) {
    // One that has had time to say hello gives its descriptor back.
    const Connection oldest = *strangers_.begin();
    if (now > peers_.at(oldest).since + answer_patience) drop(oldest);
    return;
  }
  // Rank 0 has its descriptor, and may be the only one whose hello is still to come.
  if (arrived_ == size() || !views_[0].arrived) return;
  fail({Failure::Kind::other, 0,
        fmt::format("rank 0 has too many open files to admit more than {} of the {} ranks: {}",
                    arrived_, size(), cause)});
}

void Hub::retire() {
  if (!failure_) send_to_all(Retired{});
}

// Start-up.

void Hub::greet(Connection connection, Hello hello) {
  if (hello.version != protocol_version) {
    return refuse(connection, false,
                  fmt::format("rank 0 speaks version {} of cohort's protocol and this rank speaks "
                              "version {}; run the same release everywhere",
                              protocol_version, hello.version));
  }
  if (hello.meeting != admission_.meeting) {
    return refuse(connection, true, "the address is left over from an earlier job");
  }
  if (!same_secret(hello.token, admission_.token)) {
    return refuse(connection, false,
                  "another job is listening there, or COHORT_TOKEN differs between the ranks");
  }
  const int rank = hello.rank;
  const bool seen = rank >= 0 && rank < size() && views_[rank].arrived;
  if (seen && (failure_ || views_[rank].left)) return refuse(connection, true, "its job has ended");

  const std::optional<Failure> objection = objection_to(hello);
  // A job that is already running is not disturbed by an extra process.
  if (objection && arrived_ == size()) return refuse(connection, false, objection->message);
  if (objection) fail(*objection);
  if (rank >= 0 && rank < size() && !seen) {
    views_[rank].arrived = true;
    ++arrived_;
  }
  if (failure_) {
    output_.send({connection}, encode_message(Failed{*failure_}));
    return drop(connection);
  }

  Peer& peer = peers_.at(connection);
  peer.rank = rank;
  strangers_.erase(connection);
  views_[rank].host = hello.host;
  members_[rank] = {connection, std::move(hello), peer.local_address, poll_};
  send(rank, Admitted{});
  limit_strangers();
  if (arrived_ == size()) welcome();
}

std::optional<Failure> Hub::objection_to(const Hello& hello) const {
  const auto objection = [&](Failure::Kind kind, const std::string& message) {
    return Failure{kind, hello.rank, message};
  };
  if (hello.world_size != size() || hello.rank < 0 || hello.rank >= size()) {
    return objection(
        Failure::Kind::mismatch,
        fmt::format("ranks disagree on the world size: rank 0 has {} and rank {} has {}", size(),
                    hello.rank, hello.world_size));
  }
  if (views_[hello.rank].arrived) {
    return objection(Failure::Kind::other,
                     fmt::format("two processes claim to be rank {}, on hosts {} and {}",
                                 hello.rank, quote(views_[hello.rank].host), quote(hello.host)));
  }
  if (hello.terms != admission_.terms) {
    return objection(
        Failure::Kind::mismatch,
        fmt::format("ranks disagree on their settings: rank 0 has {} and rank {} has {}",
                    admission_.terms, hello.rank, hello.terms));
  }
  return std::nullopt;
}

void Hub::welcome() {
  struct Node {
    int index = 0;
    int ranks = 0;
    std::set<int> cpus{};
    double quota = 0;
    std::set<int> local_ranks{};
    bool repeats = false;
  };
  std::map<std::pair<std::string, int>, Node> nodes;
  Welcome welcome;
  welcome.backends = members_[0].hello.backends;
  welcome.master_host = views_[0].host;
  for (Member& member : members_) {
    Hello& hello = member.hello;
    const Node fresh{static_cast<int>(nodes.size())};
    Node& node = nodes.try_emplace({hello.host, hello.launcher_node}, fresh).first->second;
    ++node.ranks;
    if (hello.launcher_local_rank >= 0 &&
        !node.local_ranks.insert(hello.launcher_local_rank).second)
      node.repeats = true;
    node.cpus.insert(hello.cpus.begin(), hello.cpus.end());
    node.quota = std::max(node.quota, hello.cpu_quota);
    hello.cpus = {};
    welcome.nodes.push_back(node.index);
    if (node.index != 0 && welcome.master_address.empty())
      welcome.master_address = member.reached_at;
    std::erase_if(welcome.backends, [&](const std::string& name) {
      return std::find(hello.backends.begin(), hello.backends.end(), name) == hello.backends.end();
    });
  }
  for (const auto& [identity, node] : nodes) {
    if (node.repeats) welcome.nodes_with_repeats.push_back(node.index);
    if (std::cmp_greater(node.ranks, node.cpus.size()) ||
        (node.quota > 0 && node.ranks > std::ceil(node.quota))) {
      welcome.crowded_nodes.push_back(node.index);
    }
  }
  send_to_all(welcome);
}

// The store.

bool Hub::handle(int rank, const Set& set) {
  for (const Store::Reader& reader : store_.set(set.key, set.value)) {
    send(reader.rank, Reply{reader.request, set.value});
  }
  if (store_.is_full()) {
    store_.erase(set.key);
    fail({Failure::Kind::other, rank,
          fmt::format("rank {} filled the job's store beyond {} bytes", rank, Store::capacity)});
  }
  return true;
}

bool Hub::handle(int rank, const Get& get) {
  if (const auto* value = store_.get(get.key, {rank, get.request})) {
    send(rank, Reply{get.request, *value});
  }
  return true;
}

bool Hub::handle(int /*rank*/, const Erase& erase) {
  store_.erase(erase.key);
  return true;
}

// Data loaders.

bool Hub::handle(int rank, const PassReport& report) {
  for (std::string& text : epochs_.add(rank, report)) send(rank, Warning{std::move(text)});
  return true;
}

// Who is waiting, and who has gone.

bool Hub::is_valid(const Wait& wait) const {
  const auto is_rank = [&](int rank) { return rank >= 0 && rank < size(); };
  return (wait.peer == -1 || is_rank(wait.peer)) &&
         std::all_of(wait.members.begin(), wait.members.end(), is_rank);
}

bool Hub::handle(int rank, Status& status) {
  RankView& view = views_[rank];
  for (History& history : status.changed) view.histories[history.group] = std::move(history.calls);
  view.waits = std::move(status.waits);
  // What a poll has brought stays until its inquiry is concluded, or the rank has moved.
  if (status.poll != 0 || status.blocked.seconds == 0 || view.blocked.seconds == 0) {
    view.blocked = std::move(status.blocked);
  }
  for (const NamedWait& named : view.blocked.named) {
    if (!is_valid(named.wait)) return false;
  }
  if (status.poll == poll_ && std::exchange(members_[rank].answered_poll, poll_) != poll_) {
    --awaited_answers_;
  }
  for (const Wait& wait : view.waits) {
    if (!is_valid(wait)) return false;
    fail_if_hopeless(rank, wait);
  }
  return true;
}

bool Hub::handle(int rank, const Close& close) {
  Closing& closing = closing_[close.group];
  closing.closed[rank] = close;
  if (close.group == world_id) {
    views_[rank].left = true;
    for (std::string& text : epochs_.leave(rank)) send(rank, Warning{std::move(text)});
  } else {
    views_[rank].histories.erase(close.group);
  }
  std::erase_if(views_[rank].waits, [&](const Wait& wait) { return wait.group == close.group; });
  if (closing.earliest < 0 || close.collectives < closing.closed[closing.earliest].collectives) {
    closing.earliest = rank;
  }
  for (int other = 0; other < size(); ++other) {
    for (const Wait& wait : views_[other].waits) fail_if_hopeless(other, wait);
  }
  if (std::cmp_greater_equal(closing.closed.size(), close.size)) release(close.group);
  return true;
}

void Hub::release(const std::string& group) {
  const auto closed = std::move(closing_.extract(group).mapped().closed);
  for (const auto& [rank, close] : closed) {
    for (const Traffic& traffic : close.traffic) {
      const auto peer = closed.find(traffic.peer);
      if (peer == closed.end() || traffic_with(peer->second, rank).received >= traffic.sent)
        continue;
      fail({Failure::Kind::peer, traffic.peer,
            fmt::format("rank {} left without receiving message #{} from rank {}", traffic.peer,
                        traffic.sent, rank)});
    }
  }
  store_.erase_prefix(group + '/');
  if (group == world_id) output_.finished();
  for (const auto& [rank, close] : closed) send(rank, Reply{close.request});
}

void Hub::fail_if_hopeless(int rank, const Wait& wait) {
  const auto closing = closing_.find(wait.group);
  if (closing == closing_.end()) return;
  const int gone = wait.kind == Wait::Kind::collective ? closing->second.earliest : wait.peer;
  const auto close = closing->second.closed.find(gone);
  if (close == closing->second.closed.end()) return;
  const std::uint64_t made = wait.kind == Wait::Kind::collective ? close->second.collectives
                             : wait.kind == Wait::Kind::send
                                 ? traffic_with(close->second, rank).received
                                 : traffic_with(close->second, rank).sent;
  if (made >= wait.call.number) return;
  const char* what =
      wait.group == world_id || views_[gone].left ? "left its scope" : "dropped its group";
  fail({Failure::Kind::left_early, gone,
        fmt::format("rank {} {} early, so {} can never finish{}", gone, what, name_wait(wait),
                    wait.group == world_id ? name_last_call(views_[gone]) : "")});
}

bool Hub::handle(int /*rank*/, const Failed& failed) {
  fail(failed.failure);
  return true;
}

// Inquiries.

bool Hub::open_inquiry(Connection from, int rank, const Inquiry& inquiry, Deadline now) {
  const Wait& wait = inquiry.wait;
  if (!is_valid(wait) || inquiry.reason > Reason::transport || inquiry.reason == Reason::deadlock)
    return false;
  if (inquiry.reason == Reason::mismatch) saw_mismatch_.insert(rank);
  if (inquiry.reason != Reason::report) fail_if_hopeless(rank, wait);
  if (failure_ && inquiry.reason != Reason::report) return true;
  if (inquiry.reason == Reason::stall) {
    // Any answer tells the rank that the server is not what has stopped.
    send(rank, Reply{inquiry.request});
    const auto key = fmt::format("{} {} {} {}", wait.group, static_cast<int>(wait.kind), wait.peer,
                                 wait.call.number);
    if (!warned_.insert(key).second) return true;
  }
  poll_for(from, rank, inquiry, now);
  return true;
}

// One poll serves all the inquiries that arrive while it is open.
void Hub::poll_for(Connection from, int rank, const Inquiry& inquiry, Deadline now) {
  if (inquiries_.empty()) {
    awaited_answers_ = std::ranges::count_if(
        members_, [](const Member& member) { return member.connection.has_value(); });
    send_to_all(Poll{++poll_});
  }
  const bool is_own_poll = inquiries_.empty() || inquiries_.back().rank == no_rank;
  const Deadline due = is_own_poll ? now + answer_patience : inquiries_.back().due;
  inquiries_.push_back({from, rank, inquiry, poll_, due});
}

bool Hub::is_answered(const OpenInquiry& open) const {
  const Wait& wait = open.inquiry.wait;
  switch (open.inquiry.reason) {
    // The whole time is left for the real cause to show.
    case Reason::transport:
      return false;
    case Reason::mismatch:
      return saw_mismatch_.size() >= (wait.members.empty() ? members_.size() : wait.members.size());
    default:
      return awaited_answers_ == 0;
  }
}

void Hub::conclude(const OpenInquiry& open) {
  for (int rank = 0; rank < size(); ++rank) {
    views_[rank].silent = members_[rank].connection && members_[rank].answered_poll < open.poll;
  }
  const Inquiry& inquiry = open.inquiry;
  if (inquiry.reason == Reason::report) {
    const std::string cause = failure_ ? "\nit has failed: " + failure_->message : "";
    output_.send({open.from}, encode_message(Reply{inquiry.request, describe_job(views_) + cause}));
    return;
  }
  if (failure_) return;
  if (inquiry.reason == Reason::deadlock) return conclude_deadlock();
  if (inquiry.reason == Reason::mismatch) return fail(explain_mismatch(views_, inquiry.wait));
  if (inquiry.reason == Reason::transport) {
    // A backend may give up on a lost node sooner than the control plane does.
    fail_for_unreachable_nodes();
    return fail({Failure::Kind::other, open.rank,
                 fmt::format("{} failed on rank {}: {}", name_wait(inquiry.wait), open.rank,
                             inquiry.text)});
  }
  const Failure found = explain_wait(views_, inquiry.wait, inquiry.reason == Reason::timeout);
  if (inquiry.wait.kind == Wait::Kind::leave && found.rank < 0) {
    if (inquiry.reason == Reason::timeout) let_leave(open.rank, inquiry);
  } else if (inquiry.reason == Reason::timeout) {
    fail(found);
  } else {
    send(open.rank, Warning{found.message});
  }
}

// The others are only busy. The rank that has left need not wait for them any longer.
void Hub::let_leave(int rank, const Inquiry& inquiry) {
  std::vector<int> staying;
  for (int other = 0; other < size(); ++other) {
    if (!views_[other].left) staying.push_back(other);
  }
  if (rank == 0 && staying.size() > 1) {
    send(0, Warning{fmt::format(
                "rank 0 has waited {} for {} to end their scope, and leaves. From now on errors "
                "name no rank at fault, and a message that nobody receives goes unnoticed",
                name_duration(Seconds(inquiry.wait.seconds)), name_ranks(staying))});
  }
  send(rank, Reply{inquiry.request});
}

void Hub::conclude_deadlock() {
  const auto finding = deadlocks_.conclude(views_);
  if (!finding) return;
  if (finding->is_certain) return fail(finding->failure);
  const auto speaker =
      std::find_if(views_.begin(), views_.end(), [](const RankView& view) { return !view.left; });
  send(static_cast<int>(speaker - views_.begin()), Warning{finding->failure.message});
}

// Output.

void Hub::fail(const Failure& failure) {
  if (failure_) return;
  failure_ = failure;
  output_.failed(failure);
  send_to_all(Failed{failure});
}

void Hub::refuse(Connection connection, bool retry, const std::string& reason) {
  output_.send({connection}, encode_message(Refusal{retry, reason}));
  drop(connection);
}

void Hub::drop(Connection connection) {
  output_.drop(connection);
  disconnected(connection);
}

void Hub::send(int rank, const Message& message) {
  if (const auto to = members_[rank].connection) output_.send({*to}, encode_message(message));
}

// Rank 0 comes last, since it may stop the server as soon as it has heard.
void Hub::send_to_all(const Message& message) {
  std::vector<Connection> to;
  for (auto member = members_.rbegin(); member != members_.rend(); ++member) {
    if (member->connection) to.push_back(*member->connection);
  }
  output_.send(to, encode_message(message));
}

}  // namespace cohort::detail
