#include "simulation.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "os/records.hpp"

namespace cohort::test {
namespace {

using namespace std::chrono_literals;
using namespace detail::membership;
using detail::Endpoint;

constexpr auto step_time = 25ms;
constexpr int door_port = 1000;

// A process's id and port are its index plus 1.
Endpoint address_of(int index, int node) { return {fmt::format("node{}", node), index + 1}; }

}  // namespace

Simulation::Simulation(std::uint64_t seed, const std::vector<int>& nodes, int min_ranks)
    : random(seed), min_ranks_(min_ranks) {
  const int size = static_cast<int>(nodes.size());
  for (int rank = 0; rank < size; ++rank) start(nodes[rank], rank, size);
}

int Simulation::start(int node, int launch_rank, int launch_size) {
  const int index = static_cast<int>(processes.size());
  Config config{
      .self = {.id = index + 1U, .address = address_of(index, node), .node = std::to_string(node)},
      .door = {"node0", door_port},
      .is_door_fixed = true,
      .launch_rank = launch_rank,
      .launch_size = launch_size,
      .min_ranks = min_ranks_,
      .silence = silence,
      .patience = 4 * silence};
  // A newcomer's supervisor knows the processes that were started before it.
  for (int other = 0; other < index && launch_rank < 0; ++other)
    config.contacts.push_back(address_of(other, processes[other].node));
  processes.push_back({std::make_unique<Member>(config, now_), node});
  processes.back().member->offer("state");
  processes.back().member->describe_job({"backend"});
  return index;
}

int Simulation::add_newcomer(int node) { return start(node, -1, 0); }

void Simulation::kill(int index) {
  processes[index].is_dead = true;
  note_end(index);
}

// Those that have a connection to the process see it end, and try again.
void Simulation::note_end(int index) {
  if (!ended_.insert(index).second) return;
  for (int other = 0; other < std::ssize(processes); ++other) {
    if (processes[other].peers.erase(index) != 0) post({index, other, std::nullopt});
  }
}

void Simulation::ask_to_leave(int index) {
  act(index, [](Member& member) { member.ask_to_leave(); });
}

void Simulation::suspect(int index) {
  act(index, [](Member& member) {
    if (member.generation()) member.regroup(member.generation()->number, {});
  });
}

void Simulation::cut(int node, int other) {
  if (node != other) cuts_.insert({{node, other}, {other, node}});
}

void Simulation::isolate(const std::set<int>& nodes) {
  for (const int node : nodes) {
    for (const Process& process : processes) {
      if (!nodes.contains(process.node)) cut(node, process.node);
    }
  }
}

void Simulation::lose_messages() {
  std::erase_if(in_flight_, [](const auto& entry) { return entry.second.envelope.has_value(); });
  std::erase_if(held_, [](const Packet& packet) { return packet.envelope.has_value(); });
}

void Simulation::heal() {
  cuts_.clear();
  for (Process& process : processes) process.is_stopped = false;
}

bool Simulation::can_pass(const Packet& packet) const {
  return !cuts_.contains({processes[packet.from].node, processes[packet.to].node});
}

void Simulation::post(Packet packet) {
  detail::Deadline& arrival = last_arrival_[{packet.from, packet.to}];
  // Within a node only a stop holds a message up for long, and `Member::holds_lease` relies on
  // that.
  const bool is_local = processes[packet.from].node == processes[packet.to].node;
  const Duration longest =
      is_local ? std::min<Duration>(longest_delay, silence / 8) : longest_delay;
  arrival = std::max(arrival, now_ + Duration(random() % longest.count()));
  in_flight_.emplace(arrival, std::move(packet));
}

int Simulation::door_holder() {
  if (door_holder_ >= 0 && !processes[door_holder_].is_gone()) return door_holder_;
  const auto found = std::ranges::find_if(processes, [](const Process& process) {
    return process.node == 0 && !process.is_gone() && !process.is_stopped &&
           process.member->may_hold_door();
  });
  return door_holder_ = found != processes.end() ? static_cast<int>(found - processes.begin()) : -1;
}

void Simulation::act(int index, const std::function<void(Member&)>& action) {
  if (processes[index].is_gone() || processes[index].is_stopped) return;
  Member& member = *processes[index].member;
  const auto before = member.generation();
  member.advance(now_);
  action(member);
  member.advance(now_);
  if (member.generation() != before) check_generation(*member.generation());
  work(index);
  send_outbox(index);
}

void Simulation::send_outbox(int index) {
  Member& member = *processes[index].member;
  for (auto& [address, envelope] : member.take_outbox()) {
    const int to = address.port == door_port ? door_holder() : address.port - 1;
    if (to >= 0) post({index, to, std::move(envelope)});
  }
  if (member.ending()) note_end(index);
}

void Simulation::check_generation(const Generation& generation) {
  const std::string bytes = detail::encode_record(generation);
  if (generations_.try_emplace(generation.number, bytes).first->second != bytes)
    violations.push_back(fmt::format("there are two generations {}", generation.number));
}

// A commit follows a collective, so a rank is never more than one ahead of another.
void Simulation::work(int index) {
  Process& self = processes[index];
  Member& member = *self.member;
  const auto generation = member.generation();
  if (!generation || member.regrouping() != nullptr || member.ending()) return;
  if (std::exchange(self.entered, generation->number) != generation->number) {
    self.commits = 0;
    self.has_paused = false;
  }
  if (generation->shortage == Generation::Shortage::final) return member.end_job({true}, true);
  if (member.owes_pause()) {
    member.pause(self.commits);
    member.advance(now_);
    self.has_paused = true;
    self.paused_at = self.commits;
  }
  const auto last = member.last_commit();
  if (last && (self.commits > *last ||
               last_commits_.try_emplace(self.entered, *last).first->second != *last)) {
    violations.push_back(fmt::format("process {} does not stop with the others", index));
  }
  const bool are_all_here = std::ranges::all_of(generation->members, [&](const auto& each) {
    const Process& other = processes[each.id - 1];
    return other.entered == self.entered && other.commits >= self.commits && !other.is_gone();
  });
  if (!are_all_here) return;
  if (last == self.commits) {
    member.regroup(self.entered, {Reason::Occasion::commit});
    member.advance(now_);
  } else if ((last || !self.has_paused || self.commits == self.paused_at) && random() % 2 == 0) {
    ++self.commits;
  }
}

void Simulation::deliver(const Packet& packet) {
  const bool is_behind = std::ranges::any_of(held_, [&](const Packet& other) {
    return other.from == packet.from && other.to == packet.to;
  });
  if (is_behind || !can_pass(packet) ||
      (processes[packet.to].is_stopped && !processes[packet.to].is_gone())) {
    return held_.push_back(packet);
  }
  if (before_delivery) before_delivery(delivered);
  ++delivered;
  if (!packet.envelope) {
    const Endpoint address = address_of(packet.from, processes[packet.from].node);
    return act(packet.to, [&](Member& member) { member.note_refusal(address); });
  }
  if (processes[packet.to].is_gone()) return post({packet.to, packet.from, std::nullopt});
  processes[packet.from].peers.insert(packet.to);
  // A process may die while it sends, so that only some of its peers hear of a decision.
  if (processes[packet.from].is_dead && random() % 2 == 0) return;
  act(packet.to, [&](Member& member) { member.receive(*packet.envelope); });
}

void Simulation::run_for(Duration length) {
  for (const detail::Deadline end = now_ + length; now_ < end;) {
    const detail::Deadline step_end = now_ + step_time;
    std::map<std::pair<int, int>, int> waiting;
    for (const Packet& packet : held_) ++waiting[{packet.from, packet.to}];
    for (const Packet& packet : std::exchange(held_, {})) {
      // As in a `Mailbox`, only the latest messages wait for a peer.
      if (waiting[{packet.from, packet.to}]-- <= 4 || !packet.envelope) deliver(packet);
    }
    while (!in_flight_.empty() && in_flight_.begin()->first <= step_end) {
      const auto next = in_flight_.extract(in_flight_.begin());
      now_ = std::max(now_, next.key());
      deliver(next.mapped());
    }
    now_ = step_end;
    for (int index = 0; index < std::ssize(processes); ++index) act(index, [](Member&) {});
  }
}

std::vector<int> Simulation::survivors() const {
  std::vector<int> found;
  for (int index = 0; index < std::ssize(processes); ++index) {
    if (!processes[index].is_gone()) found.push_back(index);
  }
  return found;
}

std::string Simulation::describe() const {
  std::string text;
  for (const Process& process : processes) {
    const Member& member = *process.member;
    text += fmt::format("process {} on node {}:", member.config().self.id, process.node);
    if (const auto& generation = member.generation()) {
      text += fmt::format(" generation {} of", generation->number);
      for (const auto& each : generation->members) text += fmt::format(" {}", each.id);
    }
    if (member.regrouping() != nullptr) text += ", regrouping";
    if (member.ending()) text += ", ended: " + member.ending().value().failure.message;
    text += process.is_dead ? ", dead\n" : "\n";
  }
  return text;
}

const Generation* Simulation::settled() const {
  const std::vector<int> alive = survivors();
  const Generation* common = nullptr;
  for (const int index : alive) {
    const Member& member = *processes[index].member;
    if (!member.generation() || member.regrouping() != nullptr) return nullptr;
    if (common != nullptr && common->number != member.generation()->number) return nullptr;
    common = member.generation().get();
  }
  return common != nullptr && common->members.size() == alive.size() ? common : nullptr;
}

}  // namespace cohort::test
