#include "scope/generations.hpp"

#include <fcntl.h>
#include <fmt/format.h>

#include <algorithm>
#include <thread>

#include "membership/sigterm.hpp"
#include "os/stopwatch.hpp"
#include "os/system.hpp"
#include "os/text.hpp"
#include "scope/choice.hpp"
#include "scope/join.hpp"

namespace cohort::detail {
namespace {

using membership::Ending;
using membership::Reason;

// The last job that this process was a member of.
std::atomic<std::uint64_t> former_elastic_job = 0;

// Every rank of a generation knows where its server will listen.
class GenerationRendezvous final : public Rendezvous {
 public:
  GenerationRendezvous(Endpoint server, int own_listener, std::uint64_t job,
                       std::function<void()> check)
      : server_(std::move(server)), listener_(own_listener), job_(job), check_(std::move(check)) {}

  Fd listen(Deadline /*deadline*/) override {
    Fd copy(::fcntl(listener_, F_DUPFD_CLOEXEC, 3));
    if (!copy) throw_errno("cannot listen for the ranks");
    return copy;
  }
  Endpoint locate(Deadline /*deadline*/) override { return server_; }
  void check() const override { check_(); }
  [[nodiscard]] std::string id() const override { return std::to_string(job_); }
  [[nodiscard]] std::string describe() const override { return "at " + server_.text(); }

 private:
  Endpoint server_;
  int listener_;
  std::uint64_t job_;
  std::function<void()> check_;
};

// What the calls of a generation throw once it is over for this member, or none until then.
std::optional<Failure> end_of(std::uint64_t number, const membership::Member& member) {
  const auto& ending = member.ending();
  if (ending && ending->kind == Ending::Kind::finished)
    return Failure::loss(-1, "the other ranks have ended their scope");
  if (ending) return ending->failure;
  if (member.generation()->number != number) return member.generation()->reason.cause;
  if (const Reason* reason = member.regrouping()) return reason->cause;
  return std::nullopt;
}

bool has_finished(const membership::Member& member) {
  const auto& ending = member.ending();
  return ending && ending->kind == Ending::Kind::finished;
}

std::optional<Ending> ending_of(const membership::Member& member) { return member.ending(); }

bool has_survivable_failure(const Group& world) {
  const FailureLatch& failure = world.job().failure;
  return failure.await_if_failing() && failure.get().is_survivable();
}

}  // namespace

Generations::Generations(std::string backend, Settings settings, Launch launch, Publish publish)
    : backend_(std::move(backend)),
      settings_(std::move(settings)),
      launch_(std::move(launch)),
      publish_(std::move(publish)),
      device_rank_(launch_.local_rank),
      news_(settings_) {
  const BackendChoice choice(backend_, settings_);
  choice.check_elastic();
  if (launch_.join_error) throw Error(*launch_.join_error);
  terms_ = shared_settings(choice, settings_);
  if (choice.is_for_one_node()) terms_ += " node=" + quote(name_node(launch_));
  if (settings_.replace_ranks != 0 && launch_.rank == 0 && !SupervisorLink::find()) {
    settings_.log.warning(
        "replace_ranks has no effect, since neither a spawn nor `cohort run` has started the "
        "ranks");
  }
}

Generations::~Generations() { disconnect(); }

// Joining the job.

void Generations::start() {
  SupervisorLink::Joining joining(launch_.world_size, settings_);
  Doorway doorway(settings_, launch_);
  await_answer(doorway);
  joining.note_admission();
  const auto facts = agent_->act([](const Member& member) {
    return member.generation() ? std::nullopt : std::optional(member.facts_of_running_job());
  });
  if (!facts) return catch_up();

  is_newcomer_ = true;
  const Failure refusal{
      .message =
          "this process joins a running job, so it has no ranks to call before Elastic::run; "
          "make the call inside the function that run calls"};
  Placement placement{.rank = launch_.rank,
                      .nodes = std::vector<int>(launch_.world_size, 0),
                      .local_rank = device_rank_.value_or(0),
                      .device_rank = device_rank_.value_or(0),
                      .launcher = launch_.launcher};
  const bool is_named = BackendChoice(backend_, settings_).name() != "auto";
  const BackendChoice choice(is_named ? backend_ : facts->backend, settings_);
  publish(make_idle_world(settings_, std::move(placement), choice.backend(), refusal));
  if (facts->has_devices) world_->job().select_device();
}

void Generations::apply(Doorway& doorway, Deadline deadline) {
  agent_.reset();
  ApplicationSetup setup = doorway.prepare(terms_, deadline);
  setup.config.former_job = former_elastic_job;
  server_listener_ = std::move(setup.server_listener);
  door_host_ = setup.network.door_host;
  agent_ = std::make_unique<membership::Agent>(std::move(setup.config), std::move(setup.network),
                                               [this](const Member& member) { observe(member); });
}

// Returns once this process is a member, or knows that the job runs without it.
void Generations::await_answer(Doorway& doorway) {
  Stopwatch waited;
  const auto deadline = [&] { return deadline_in(settings_.startup_timeout - waited.elapsed()); };
  const auto text = [&](const char* state, Seconds time) {
    const auto awaited = agent_->act([](const Member& member) { return member.awaited_ranks(); });
    const auto trouble = agent_->door_trouble();
    return fmt::format("start-up {} {}, waiting for {} {}{}", state, name_duration(time),
                       awaited.empty() ? "the other ranks" : name_ranks(awaited),
                       doorway.describe(),
                       trouble && awaited == std::vector{0} ? ": " + trouble->reason : "");
  };
  const auto has_answer = [](const Member& member) {
    return member.ending() || member.generation() || !member.facts_of_running_job().backend.empty();
  };
  apply(doorway, deadline());
  for (bool has_warned = false; !agent_->wait_until(waited.next_reading(forever), has_answer);) {
    if (const auto failure = SupervisorLink::find().receive_failure()) failure->raise();
    const auto trouble = agent_->door_trouble();
    if (doorway.has_moved(deadline())) {
      apply(doorway, deadline());
    } else if (trouble && trouble->is_foreign && doorway.is_only_way()) {
      throw Error(fmt::format("rank {} was refused {}: {}", launch_.rank, doorway.describe(),
                              trouble->reason));
    }
    if (waited.elapsed() >= settings_.startup_timeout) {
      const Failure failure{Failure::Kind::timeout, -1,
                            text("timed out after", settings_.startup_timeout)};
      fail(failure);
      failure.raise();
    }
    if (waited.elapsed() >= settings_.stall_warning && !std::exchange(has_warned, true))
      settings_.log.warning(text("is stalled after", settings_.stall_warning));
  }
  if (const auto ending = agent_->act(ending_of)) raise(*ending);
}

void Generations::offer(const std::string& state) {
  agent_->act([&](Member& member) { member.offer(state); });
}

// From one generation to the next.

// Returns with a world that has not failed, as far as this process knows.
void Generations::catch_up() {
  while (true) {
    const std::shared_ptr<const Generation> next = await_generation();
    if (next == entered_) return world_->job().failure.check();
    refuse_endless_regrouping(*next);
    try {
      enter(next);
    } catch (const Error&) {
      recover_from_failed_start(*next);
    }
  }
}

std::shared_ptr<const membership::Generation> Generations::await_generation() {
  std::shared_ptr<const Generation> next;
  std::optional<Ending> ending;
  agent_->wait_until(deadline_in(forever), [&](const Member& member) {
    next = member.regrouping() == nullptr ? member.generation() : nullptr;
    ending = member.ending();
    return ending || (next && next->shortage != Generation::Shortage::awaits_replacements);
  });
  if (!ending) return next;
  if (ending->kind != Ending::Kind::finished) raise(*ending);
  if (!next || next != entered_) throw PeerError("the other ranks have ended their scope");
  return next;
}

// A backend's error or a timeout may mean a loss, so the ranks regroup to find out. If all are
// there they try once more, in case it has passed.
void Generations::refuse_endless_regrouping(const Generation& next) {
  const bool is_retry = next.number != 0 && next.lost_ranks.empty() &&
                        next.reason.occasion == Reason::Occasion::failure;
  const bool has_failed_again = is_retry && has_retried_ && agent_->commits() == 0;
  has_retried_ = is_retry;
  if (!has_failed_again) return;
  Failure failure = next.reason.cause;
  failure.recovery = Failure::Recovery::none;
  fail(failure);
  is_ending_told_ = true;
  failure.raise();
}

void Generations::enter(const std::shared_ptr<const Generation>& next) {
  agent_->enter(next->number);
  if (entered_ != nullptr) {
    const Failure& cause = world_->job().control.await_failure();
    if (!cause.is_survivable()) world_->job().failure.raise();
    retire_world(cause);
  }
  publish(join(*next));
  entered_ = next;
  number_ = next->number;
  former_elastic_job = next->job;
  const Job& job = world_->job();
  device_rank_ = job.placement.device_rank;
  const membership::JobFacts facts{job.backend.name,
                                   world_->capabilities().has(COHORT_STREAM_ORDERED)};
  agent_->act([&](Member& member) {
    is_job_starting_ = false;
    member.describe_job(facts);
  });
}

// Closes a world that has failed. The one in its place answers the getters, which other threads may
// call meanwhile, and its calls throw `cause`.
void Generations::retire_world(const Failure& cause) {
  const std::shared_ptr<Group> old = world_;
  Job& job = old->job();
  job.failure.mark_told();
  publish(make_idle_world(settings_, job.placement, job.backend, cause));
  world_->job().device = job.device.load();
  entered_ = nullptr;
  old->close();
}

std::shared_ptr<Group> Generations::join(const Generation& next) {
  const std::uint64_t number = next.number;
  const auto job = std::make_shared<Job>(settings_);
  if (world_ != nullptr) job->device = world_->job().device.load();
  job->watchdog.survives = [this, number](const Failure& failure) {
    agent_->act([&](Member& member) {
      failure.is_survivable() ? member.regroup(number, {.cause = failure})
                              : member.end_job({true, failure}, false);
    });
    return failure.is_survivable();
  };
  // The earlier job must not end with the agent locked, since its thread may be waiting for that.
  std::shared_ptr<Job> earlier = job;
  const membership::ProcessId id = agent_->act([&](const Member& member) {
    job_.swap(earlier);
    job_number_ = number;
    is_job_starting_ = true;
    is_job_interrupted_ = false;
    return member.config().self.id;
  });
  earlier.reset();

  Launch launch = launch_;
  launch.rank = next.rank_of(id);
  launch.world_size = next.size();
  launch.node_rank = static_cast<int>(
      std::ranges::find(next.members, next.members[launch.rank].node, &membership::Process::node) -
      next.members.begin());
  launch.local_rank.reset();
  launch.starts_mpi = false;
  Endpoint server = next.members.front().server;
  if (server.host.empty()) server.host = door_host_;
  const auto check = [this, number] {
    const auto cause = agent_->act([&](const Member& member) { return end_of(number, member); });
    if (cause) cause->raise();
  };
  return join_generation(
      job, backend_, std::move(launch), {number, device_rank_},
      std::make_unique<GenerationRendezvous>(server, server_listener_.get(), next.job, check));
}

// While the exception of `enter` is being handled.
void Generations::recover_from_failed_start(const Generation& next) {
  const std::string text = text_of(std::current_exception());
  std::optional<Failure> cause;
  try {
    throw;
  } catch (const PeerError& error) {
    cause = Failure::loss(error.rank(), text);
  } catch (const TimeoutError& error) {
    cause = {Failure::Kind::timeout, error.rank(), text, Failure::Recovery::drop_rank};
  } catch (const MismatchError& error) {
    cause = {Failure::Kind::mismatch, error.rank(), text};
  } catch (const Error& error) {
    cause = {Failure::Kind::other, error.rank(), text};
  }
  const std::shared_ptr<Job> job = agent_->act([&](Member& member) {
    if (!end_of(next.number, member)) {
      cause->is_survivable() ? member.regroup(next.number, {.cause = *cause})
                             : member.end_job({true, *cause}, true);
    }
    return job_;
  });
  // The other ranks would take the end of this one's connection for the cause, so that waits.
  await_generation();
  job->disconnect();
}

void Generations::publish(std::shared_ptr<Group> world) {
  world_ = std::move(world);
  publish_(world_);
}

void Generations::regroup(std::uint64_t number, const Reason& reason) {
  agent_->act([&](Member& member) { member.regroup(number, reason); });
}

void Generations::observe(const Member& member) {
  news_.tell(member);
  if (job_ == nullptr || is_job_interrupted_ || (has_finished(member) && !is_job_starting_)) return;
  if (const auto cause = end_of(job_number_, member)) {
    is_job_interrupted_ = true;
    job_->control.interrupt(*cause);
  }
}

// Working in a generation.

void Generations::agree(const std::function<void()>& attempt) {
  const std::uint64_t agreement = agreements_ + 1;
  if (!is_short_) set_standing(LinkElastic::Standing::member);
  is_agreeing_ = true;
  while (true) {
    try {
      catch_up();
      // Another rank has passed the barrier below, so this one had reached it.
      if (entered_->agreements >= agreement) break;
      attempt();
      world_->await_device_calls();
      world_->call({.operation = Operation::barrier,
                    .options = {.file = "cohort::Elastic::run", .line = 0},
                    .purpose = Purpose::results});
      const auto complete = [&](Member& member) {
        return member.complete_agreement(entered_->number, agreement);
      };
      if (agent_->act(complete)) break;
    } catch (...) {
      if (is_consequence_of_loss()) continue;
      is_agreeing_ = false;
      // Later calls must say why this process's part has ended, and not how that began.
      const auto ending = agent_->act(ending_of);
      if (is_ending_told_ && ending && entered_ != nullptr && has_survivable_failure(*world_))
        retire_world(ending->failure);
      throw;
    }
  }
  is_agreeing_ = false;
  agreements_ = agreement;
  if (!is_short_) set_standing(LinkElastic::Standing::done);
}

// While an exception is being handled. A framework may have wrapped cohort's in one of its own.
bool Generations::is_consequence_of_loss() const {
  if (is_ending_told_ || entered_ == nullptr || !has_survivable_failure(*world_)) return false;
  if (agent_->act(has_finished)) return false;
  try {
    throw;
  } catch (const Error&) {
    return true;
  } catch (...) {
    return world_->job().failure.is_told();
  }
}

void Generations::require_enough_ranks() {
  if (entered_->shortage == Generation::Shortage::none) return;
  const Failure failure{Failure::Kind::peer, -1, explain_shortage(*entered_)};
  is_short_ = true;
  set_standing(LinkElastic::Standing::short_of_ranks);
  SupervisorLink::find().send_cause(failure);
  throw TooFewRanksError(failure.message);
}

void Generations::stop_if_last_commit() {
  const std::uint64_t number = entered_->number;
  std::optional<std::uint64_t> last;
  bool is_over = false;
  const auto is_known = [&](const Member& member) {
    if (has_finished(member)) last = UINT64_MAX;
    is_over = !last && end_of(number, member);
    if (!last && !is_over) last = member.last_commit();
    return is_over || last;
  };
  Stopwatch().wait(settings_.timeout,
                   [&](Deadline deadline) { return agent_->wait_until(deadline, is_known); });
  if (last && agent_->commits() < *last) return;
  if (last) {
    world_->call({Operation::barrier, {.file = "cohort::Elastic::commit", .line = 0}});
    regroup(number, {Reason::Occasion::commit,
                     Failure::loss(-1, "the job is regrouping, so that ranks can join or leave")});
  } else if (!is_over) {
    regroup(number, {.cause = Failure::delay(-1, fmt::format("a commit timed out after {}, waiting "
                                                             "for all ranks to say where they are",
                                                             name_duration(settings_.timeout)))});
  }
  world_->job().control.await_failure();
  world_->job().failure.raise();
}

void Generations::confirm_membership() {
  const auto is_certain = [](const Member& member) {
    const auto& ending = member.ending();
    if (has_finished(member)) return true;
    const bool may_count = member.generation() && (!ending || ending->kind == Ending::Kind::failed);
    if (may_count && member.holds_lease()) return true;
    if (ending) ending->failure.raise();
    if (!may_count) throw Error("this process has not joined its job yet");
    return false;
  };
  // The lease is renewed or lost within the time of a regrouping.
  while (!agent_->act(is_certain)) std::this_thread::sleep_for(std::chrono::milliseconds(10));
}

Registration Generations::leave_on_sigterm() { return membership::leave_on_sigterm(*agent_); }

// The end.

void Generations::set_standing(LinkElastic::Standing standing) {
  agent_->act([&](const Member& /*member*/) { news_.set_standing(standing); });
}

void Generations::raise(const Ending& ending) {
  is_ending_told_ = true;
  if (ending.kind == Ending::Kind::left) throw LeftJob(ending.failure.message, ending.failure.rank);
  SupervisorLink::find().send_cause(ending.failure);
  ending.failure.raise();
}

void Generations::fail(const Failure& failure) {
  const bool is_first = agent_->act([&](Member& member) {
    if (member.ending()) return false;
    member.end_job({true, failure}, true);
    return true;
  });
  if (is_first) SupervisorLink::find().send_cause(failure);
  is_ending_told_ = true;
}

void Generations::close() noexcept {
  if (!is_short_) set_standing(LinkElastic::Standing::done);
  // A rank that has yet to complete the last agreement needs this one in the next generation.
  for (world_->close(); entered_ != nullptr && has_survivable_failure(*world_); world_->close()) {
    const bool was_told = is_ending_told_;
    try {
      catch_up();
    } catch (const std::exception&) {
      is_ending_told_ = was_told;
      if (has_survivable_failure(*world_) && entered_ != nullptr && !agent_->act(ending_of))
        continue;
      break;
    }
  }
  world_->close();
  agent_->act([](Member& member) { member.end_job({}, false); });
  disconnect();
}

void Generations::disconnect() noexcept {
  if (agent_ == nullptr) return;
  const std::shared_ptr<Job> job = agent_->act([&](Member& member) {
    member.withdraw(Ending::Kind::finished, {});
    return std::exchange(job_, nullptr);
  });
  agent_->await_end();
  if (job != nullptr) job->disconnect();
  server_listener_.reset();
}

void Generations::raise_if_untold() {
  const auto ending = agent_->act(ending_of);
  if (ending && ending->kind != Ending::Kind::finished && !is_ending_told_) raise(*ending);
}

void Generations::abandon_in_child() noexcept {
  membership::forget_agent_for_sigterm();
  server_listener_.reset();
  agent_->close_in_child();
}

}  // namespace cohort::detail
