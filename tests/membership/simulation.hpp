// An elastic job whose processes are `Member`s in one thread, on a simulated clock and network. The
// network delays each message at random, keeps the order between two processes, and says that an
// address is refused only if its process is dead and its node can be reached.
//
// Each process has a simple application: once all members work in one generation, it commits steps.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "membership/member.hpp"

namespace cohort::test {

class Simulation {
 public:
  using Duration = detail::Clock::duration;
  using Member = detail::membership::Member;

  static constexpr std::chrono::milliseconds silence{800};

  struct Process {
    std::unique_ptr<Member> member;
    int node = 0;
    bool is_dead = false;
    bool is_stopped = false;
    std::set<int> peers{};  ///< Those to which it has a connection.
    std::uint64_t entered = UINT64_MAX;
    std::uint64_t commits = 0;  ///< In the generation `entered`.
    bool has_paused = false;
    std::uint64_t paused_at =
        0;  ///< It goes one commit further at most, until it is told the last.

    [[nodiscard]] bool is_gone() const { return is_dead || member->ending(); }
  };

  /// Starts one process for each entry, which is its node.
  Simulation(std::uint64_t seed, const std::vector<int>& nodes, int min_ranks = 1);

  /// These take a process's index. `add_newcomer` returns one.
  int add_newcomer(int node);
  void kill(int index);
  void stop(int index) { processes[index].is_stopped = true; }
  void resume(int index) { processes[index].is_stopped = false; }
  void ask_to_leave(int index);
  /// Has the process's application time out, without anyone being to blame.
  void suspect(int index);

  /// Messages between these two nodes are held up until `heal`, where only the latest wait.
  void cut(int node, int other);
  void isolate(const std::set<int>& nodes);
  /// Drops the messages that are on their way or held up, as broken connections would.
  void lose_messages();
  /// Mends all links, and resumes all processes.
  void heal();

  void run_for(Duration length);
  /// For after a test has called a member itself.
  void send_outbox(int index);

  /// The generation in which all processes that are not gone work, or null if there is none.
  [[nodiscard]] const detail::membership::Generation* settled() const;
  [[nodiscard]] std::vector<int> survivors() const;
  /// A line for each process.
  [[nodiscard]] std::string describe() const;
  [[nodiscard]] std::size_t generation_count() const { return generations_.size(); }

  std::vector<Process> processes;
  /// What must never happen, and has.
  std::vector<std::string> violations;
  /// Called before each message arrives, with the number of those that have.
  std::function<void(int delivered)> before_delivery;
  Duration longest_delay = std::chrono::milliseconds(2);
  int delivered = 0;
  std::mt19937_64 random;

 private:
  struct Packet {
    int from;
    int to;
    std::optional<detail::membership::Envelope> envelope;  ///< None for a refusal.
  };

  int start(int node, int launch_rank, int launch_size);
  void post(Packet packet);
  void deliver(const Packet& packet);
  void act(int index, const std::function<void(Member&)>& action);
  void note_end(int index);
  void check_generation(const detail::membership::Generation& generation);
  void work(int index);
  [[nodiscard]] bool can_pass(const Packet& packet) const;
  [[nodiscard]] int door_holder();

  int min_ranks_;
  detail::Deadline now_{std::chrono::hours(1)};
  std::multimap<detail::Deadline, Packet> in_flight_;
  std::vector<Packet> held_;
  std::map<std::pair<int, int>, detail::Deadline> last_arrival_;
  std::set<std::pair<int, int>> cuts_;
  std::set<int> ended_;
  int door_holder_ = -1;
  std::map<std::uint64_t, std::string> generations_;     ///< Encoded, by number.
  std::map<std::uint64_t, std::uint64_t> last_commits_;  ///< By generation.
};

}  // namespace cohort::test
