#include "scope/join.hpp"

#include <fmt/format.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>

#include "cohort/detail/limits.hpp"
#include "launch/interfaces.hpp"
#include "os/alarm.hpp"
#include "os/frames.hpp"
#include "os/stopwatch.hpp"
#include "os/system.hpp"
#include "os/text.hpp"
#include "scope/choice.hpp"
#include "scope/scope.hpp"
#include "tracing/session.hpp"

namespace cohort::detail {
namespace {

using namespace std::chrono_literals;

constexpr auto attempt_time = 3s;
constexpr auto longest_backoff = 250ms;

// Warns of a start-up call that precedes the control plane, and ends the process at the timeout.
class StartupAlarm {
 public:
  StartupAlarm(const Settings& settings, const std::string& what)
      : stall_(settings.stall_warning < settings.startup_timeout ? settings.stall_warning : forever,
               [&settings, what] {
                 settings.log.warning(text("is stalled after", settings.stall_warning, what));
               }),
        timeout_(settings.startup_timeout, [&settings, what] {
          const std::string message = text("timed out after", settings.startup_timeout, what);
          SupervisorLink::find().send_cause({Failure::Kind::timeout, -1, message});
          print_line(message);
          ::_exit(1);
        }) {}

 private:
  static std::string text(const char* state, Seconds time, const std::string& what) {
    return fmt::format("start-up {} {}, waiting for all ranks to start {}", state,
                       name_duration(time), what);
  }

  Alarm stall_;
  Alarm timeout_;
};

class Joiner {
 public:
  Joiner(const std::string& backend, const Settings& settings, Launch launch,
         std::unique_ptr<Rendezvous> rendezvous)
      : job_(std::make_shared<Job>(settings)),
        settings_(job_->settings),
        choice_(backend, settings_),
        launch_(std::move(launch)),
        rendezvous_(std::move(rendezvous)) {}

  std::shared_ptr<Group> join() {
    job_->launcher = launch_.launcher;
    if (launch_.obstacle && (launch_.knows_size || !launch_.starts_mpi))
      throw Error(*launch_.obstacle);
    if (const Backend* backend = choice_.own_world()) {
      start_own_world(*backend);
    } else if (!launch_.knows_size) {
      // An MPI that does not suit the launcher may end the process, which is worse than the error.
      if (!launch_.has_pmi_server) throw Error(launch_.obstacle.value());
      take_world_of(*borrow_mpi());
    }
    job_->rank = launch_.rank;
    SupervisorLink::Joining joining(launch_.world_size, settings_);
    meet();
    joining.note_admission();

    Recorder startup(Wait{Wait::Kind::start, std::string(world_id)});
    const Watchdog::Ticket ticket = job_->watch(startup);
    cohort_signature none{};
    startup.enter(none, {}, settings_.startup_timeout);
    try {
      take_place(job_->control().await_welcome());
      return start_backend();
    } catch (const BackendFailure& failure) {
      job_->fail(startup, Inquiry::Reason::transport, failure.what());
    } catch (const std::exception&) {
      job_->fail({Failure::Kind::other, -1, text_of(std::current_exception())});
    }
  }

 private:
  std::unique_ptr<Transport> start_before_control_plane(const Backend& backend) {
    call_at_exit(backend, settings_, launch_.rank);
    const StartupAlarm alarm(settings_, "the backend " + quote(backend.name));
    try {
      return std::make_unique<Transport>(
          *job_, backend, Topology::world(launch_.rank, std::vector<int>(launch_.world_size, 0)));
    } catch (const BackendFailure& failure) {
      if (!launch_.obstacle) throw Error(failure.what());
      throw Error(fmt::format("{}. MPI could not tell: {}", *launch_.obstacle, failure.what()));
    }
  }

  void start_own_world(const Backend& backend) {
    if (launch_.world_size > 1 && !launch_.starts_mpi) {
      throw Error(fmt::format(
          "the backend {} cannot start under the launcher {} ({}): each of its {} ranks would be a "
          "world of one. Use mpirun or srun --mpi=pmix, or choose another backend",
          quote(backend.name), quote(launch_.launcher), launch_.reason, launch_.world_size));
    }
    job_->backend_settings = choice_.own_settings();
    transport_ = start_before_control_plane(backend);
    take_world_of(*transport_);
  }

  void take_world_of(const Transport& transport) {
    const cohort_plugin& table = transport.backend().table;
    const int rank = table.get_rank(transport.instance());
    const int size = table.get_world_size(transport.instance());
    // The application has chosen some of the launcher's ranks, or put them in another order.
    if (rank != launch_.rank || (launch_.knows_size && size != launch_.world_size)) {
      launch_.local_rank.reset();
    }
    launch_.rank = rank;
    launch_.world_size = size;
    launch_.obstacle.reset();
  }

  // Any backend with a world of its own, for a job that runs on another.
  std::unique_ptr<Transport> borrow_mpi() {
    for (const Backend& backend : automatic_backends(settings_)) {
      if (backend.has(COHORT_OWN_WORLD)) return start_before_control_plane(backend);
    }
    throw Error(launch_.obstacle.value_or("no MPI plugin can run here"));
  }

  // Rank 0's text, through the world of a backend that has its own.
  std::string share(const std::string& text) {
    const std::unique_ptr<Transport> borrowed = transport_ == nullptr ? borrow_mpi() : nullptr;
    const Transport& transport = transport_ != nullptr ? *transport_ : *borrowed;
    constexpr std::size_t room = 2048;
    std::string ours = text;
    ours.resize(room);
    std::string all(room * launch_.world_size, '\0');
    const StartupAlarm alarm(settings_, "their scope");
    try {
      transport.submit(
          make_call(COHORT_ALL_GATHER, as_bytes(ConstBuffer(ours)), as_bytes(Buffer(all)), room));
    } catch (const BackendFailure& failure) {
      throw Error(failure.what());
    }
    return all.substr(0, std::min(all.find('\0'), room));
  }

  [[nodiscard]] Hello hello() const {
    const auto on_or_off = [](bool value) { return value ? "on" : "off"; };
    const bool traces = choice_.name() == "auto"
                            ? settings_.trace.has_value()
                            : trace_path(settings_, choice_.backend()).has_value();
    Hello hello;
    hello.meeting = rendezvous_ != nullptr ? rendezvous_->id() : "";
    hello.token = admission_token(launch_, settings_);
    hello.rank = launch_.rank;
    hello.world_size = launch_.world_size;
    hello.host = host_name();
    hello.launcher_node = launch_.node_rank.value_or(-1);
    hello.launcher_local_rank = launch_.local_rank.value_or(-1);
    hello.terms = fmt::format("backend={} checks={} force_fallbacks={} trace={} summary={}",
                              choice_.name() == "auto" ? "auto" : choice_.backend().name,
                              on_or_off(settings_.checks), on_or_off(settings_.force_fallbacks),
                              on_or_off(traces), on_or_off(settings_.summary));
    hello.backends = choice_.candidates(launch_.starts_mpi);
    hello.cpus = allowed_cpus();
    hello.cpu_quota = cpu_quota();
    return hello;
  }

  void meet() {
    if (rendezvous_ == nullptr && launch_.world_size > 1) {
      rendezvous_ = make_rendezvous(
          launch_, settings_, current_environment(),
          [this](const std::string& text) { return share(text); }, transport_ != nullptr);
    }
    if (launch_.rank != 0) return job_->attach(connect_to_server(), nullptr);

    Fd listener = rendezvous_ != nullptr ? rendezvous_->listen(deadline_) : Fd();
    const Hello greeting = hello();
    // Other launchers kill the survivors before they can speak, so the cause is printed here. A
    // supervisor of ours reports it itself, and a lone rank has its exception.
    const bool prints = !SupervisorLink::find() && launch_.world_size > 1;
    auto server =
        std::make_unique<Server>(std::move(listener),
                                 Admission{launch_.world_size, greeting.meeting, greeting.token,
                                           greeting.terms, settings_.node_timeout},
                                 [prints](const Failure& failure) {
                                   if (prints) print_line(failure.message);
                                 });
    Fd connection = server->take_own_connection();
    std::string reason;
    send_frame(connection.get(), encode_message(greeting), deadline_);
    if (!is_admitted(connection, greeting, "its own server", deadline_in(forever), reason))
      throw Error(reason);
    job_->attach(std::move(connection), std::move(server));
  }

  Fd connect_to_server() {
    std::string reason = "there was no time to try";
    // The port of a rank 0 that has gone may be another job's by now, whose Gloo would take a
    // caller for its peer. This rank then only waits for its supervisor's news.
    bool has_gone = false;
    for (auto backoff = 1ms;; backoff = std::min(2 * backoff, longest_backoff)) {
      const Endpoint server = rendezvous_->locate(deadline_);
      Fd connection;
      if (!has_gone) {
        connection = try_connect(server, std::min(deadline_, deadline_in(attempt_time)), reason);
        const bool is_refused = !connection && errno == ECONNREFUSED;
        has_gone = is_refused && rendezvous_->listens_from_the_start();
        if (is_refused && !server.is_private && !is_loopback(server.host)) reason += loopback_hint;
      }
      if (connection && greet(connection, server, reason)) {
        if (!server.is_private) toward_master_ = local_endpoint(connection.get()).host;
        return connection;
      }
      note_delay(reason);
      const Deadline wake = deadline_in(backoff);
      std::this_thread::sleep_until(wake);
      discount_time_since(wake);
    }
  }

  // Hanging up on a server that is only slow would look like this rank's death, so the wait for an
  // answer ends only when rank 0 turns out to be elsewhere.
  bool greet(const Fd& connection, const Endpoint& server, std::string& reason) {
    const Hello greeting = hello();
    send_frame(connection.get(), encode_message(greeting), deadline_);
    while (!await_answer(connection)) {
      reason = "something accepts connections there, but does not answer";
      note_delay(reason);
      if (rendezvous_->locate(deadline_).text() != server.text() ||
          rendezvous_->id() != greeting.meeting) {
        return false;
      }
    }
    return is_admitted(connection, greeting, server.text(), deadline_in(attempt_time), reason);
  }

  bool await_answer(const Fd& connection) {
    const Deadline wake = std::min(deadline_, deadline_in(1s));
    const bool answered = wait_for(connection.get(), POLLIN, wake);
    discount_time_since(wake);
    return answered;
  }

  // A wait that ends long after its time was stopped, as by Ctrl-Z, and that counts toward nothing.
  void discount_time_since(Deadline wake) {
    const auto late = Clock::now() - wake;
    if (late < Stopwatch::period) return;
    deadline_ += late;
    if (warning_at_ != Deadline::max()) warning_at_ += late;
  }

  void note_delay(const std::string& reason) {
    if (const auto failure = SupervisorLink::find().receive_failure()) failure->raise();
    const auto text = [&](const char* state, Seconds time) {
      return fmt::format("start-up {} {}, waiting for rank 0 {}: {}", state, name_duration(time),
                         rendezvous_->describe(), reason);
    };
    if (Clock::now() >= deadline_)
      throw TimeoutError(text("timed out after", settings_.startup_timeout), 0);
    if (Clock::now() >= warning_at_) {
      settings_.log.warning(text("is stalled after", settings_.stall_warning));
      warning_at_ = Deadline::max();
    }
  }

  void take_place(const Welcome& welcome) {
    rendezvous_.reset();
    job_->nodes = welcome.nodes;
    const Topology world = Topology::world(job_->rank, job_->nodes);
    const int node = world.nodes[world.rank];
    const bool repeats = std::ranges::count(welcome.nodes_with_repeats, node) != 0;
    job_->local_rank = repeats ? world.local_rank : launch_.local_rank.value_or(world.local_rank);
    job_->crowded =
        std::count(welcome.crowded_nodes.begin(), welcome.crowded_nodes.end(), node) != 0;
    // Rank 0's neighbours may have reached it over loopback, which the other nodes cannot.
    job_->address = data_address(settings_, current_environment(), world.node_count == 1,
                                 node == 0 ? welcome.master_address : toward_master_);
    choice_.decide(welcome.backends, job_->nodes);
    choice_.check_shape(world.node_count, world.size());
    job_->backend = choice_.backend();
    if (transport_ == nullptr) job_->backend_settings = choice_.own_settings();
  }

  std::shared_ptr<Group> start_backend() {
    Topology world = Topology::world(job_->rank, job_->nodes);
    if (transport_ != nullptr) {
      transport_->settle(std::move(world));
    } else {
      call_at_exit(job_->backend, settings_, job_->rank);
      transport_ = std::make_unique<Transport>(*job_, job_->backend, std::move(world));
      transport_->settle();
    }
    settings_.log.debug(fmt::format("rank {} of {} joined on {} from {}", job_->rank,
                                    job_->nodes.size(), job_->backend.name, job_->address));
    return std::make_shared<Group>(job_, std::move(transport_), nullptr);
  }

  std::shared_ptr<Job> job_;
  const Settings& settings_;
  Deadline deadline_ = deadline_in(settings_.startup_timeout);
  Deadline warning_at_ = deadline_in(settings_.stall_warning);
  BackendChoice choice_;
  Launch launch_;
  std::unique_ptr<Rendezvous> rendezvous_;
  std::unique_ptr<Transport> transport_;
  std::string toward_master_;
};

}  // namespace

std::shared_ptr<Group> join_job(const std::string& backend, const Settings& settings, Launch launch,
                                std::unique_ptr<Rendezvous> rendezvous) {
  try {
    auto world = Joiner(backend, settings, std::move(launch), std::move(rendezvous)).join();
    start_tracing(*world);
    return world;
  } catch (const std::system_error& error) {
    const std::string limit = name_limit(error.code().value());
    throw Error(
        fmt::format("start-up failed: {}{}{}", error.what(), limit.empty() ? "" : "; ", limit));
  } catch (const std::bad_alloc&) {
    throw Error("start-up failed: " + describe_errno(ENOMEM));
  }
}

std::shared_ptr<Group> make_lone_world() {
  const auto job = std::make_shared<Job>(Settings{});
  job->backend = load_backend("serial", job->settings);
  auto transport = std::make_unique<Transport>(*job, job->backend, Topology::world(0, job->nodes));
  transport->settle();
  return std::make_shared<Group>(job, std::move(transport), nullptr);
}

}  // namespace cohort::detail
