#include "membership/agent.hpp"

#include <ctime>
#include <utility>

#include "os/records.hpp"
#include "os/threads.hpp"

namespace cohort::detail::membership {
namespace {

// How long a process that ends waits for a peer to read its last message.
constexpr std::chrono::seconds time_for_last_words{1};

// A lease must run out while this machine is suspended, during which `Clock` stands still.
Deadline time_since_boot() {
  timespec time{};
  ::clock_gettime(CLOCK_BOOTTIME, &time);
  return Deadline(std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec));
}

}  // namespace

Agent::Turn::Turn(Agent& agent) : agent_(agent), lock_(agent.mutex_) {
  agent_.member_.advance(time_since_boot());
}

Agent::Turn::~Turn() {
  agent_.member_.advance(time_since_boot());
  agent_.answer_pause();
  agent_.observer_(agent_.member_);
  agent_.changed_.notify_all();
  if (std::this_thread::get_id() != agent_.own_thread_) agent_.mailbox_.wake();
}

Agent::Agent(Config config, Network network, Observer observer)
    : mailbox_(std::move(network.token), std::move(network.door_host), config.silence),
      door_listener_(std::move(network.door_listener)),
      observer_(std::move(observer)),
      member_(std::move(config), time_since_boot()) {
  mailbox_.add_listener(std::move(network.listener));
  if (network.open_door) mailbox_.add_listener(std::move(network.open_door));
  thread_ = start_thread("cohort-member", [this] { run(); });
}

Agent::~Agent() {
  act([](Member& member) { member.withdraw(Ending::Kind::failed, {}); });
  await_end();
}

void Agent::await_end() {
  std::call_once(joined_, [this] { thread_.join(); });
}

bool Agent::wait_until(Deadline deadline, const std::function<bool(const Member&)>& is_done) {
  std::unique_lock lock(mutex_);
  return changed_.wait_until(lock, deadline, [&] { return is_done(member_); });
}

std::optional<Mailbox::Trouble> Agent::door_trouble() {
  const std::lock_guard lock(mutex_);
  return door_trouble_;
}

void Agent::enter(std::uint64_t number) {
  const std::lock_guard lock(mutex_);
  entered_ = number;
  commits_ = 0;
  is_pause_wanted_ = paused_in_ == number;
}

void Agent::request_leave() noexcept {
  is_leave_requested_ = true;
  mailbox_.wake();
}

void Agent::answer_pause() {
  if (!member_.owes_pause()) return;
  paused_in_ = member_.generation()->number;
  const bool has_entered = entered_ == paused_in_;
  if (has_entered) is_pause_wanted_ = true;
  member_.pause(has_entered ? commits_.load() : 0);
  member_.advance(time_since_boot());
}

void Agent::run() {
  own_thread_ = std::this_thread::get_id();
  for (Mailbox::Events events;;) {
    {
      const Turn turn(*this);
      take(events);
    }
    std::unique_lock lock(mutex_);
    if (member_.may_hold_door()) try_to_hold_door();
    const Member::Outbox outbox = member_.take_outbox();
    const bool has_ended = member_.ending().has_value();
    const Deadline wake = deadline_in(member_.next_advance() - time_since_boot());
    lock.unlock();
    for (const auto& [address, envelope] : outbox) mailbox_.send(address, encode_record(envelope));
    if (has_ended) break;
    events = mailbox_.wait(wake);
  }
  mailbox_.close(deadline_in(time_for_last_words));
}

void Agent::take(const Mailbox::Events& events) {
  if (is_leave_requested_.exchange(false)) member_.ask_to_leave();
  for (const std::string& body : events.messages) {
    if (const auto envelope = decode_record<Envelope>(body)) member_.receive(*envelope);
  }
  for (const Mailbox::Trouble& trouble : events.troubles) {
    if (trouble.address == member_.config().door) {
      door_trouble_ = trouble;
      if (trouble.is_refused) try_door_at_ = {};
    } else if (trouble.is_refused) {
      member_.note_refusal(trouble.address);
    }
  }
}

void Agent::try_to_hold_door() {
  if (!door_listener_ || Clock::now() < try_door_at_) return;
  try_door_at_ = Clock::now() + member_.config().period();
  try {
    mailbox_.add_listener(listen_on(*door_listener_));
    door_listener_.reset();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): another process holds it.
  }
}

}  // namespace cohort::detail::membership
