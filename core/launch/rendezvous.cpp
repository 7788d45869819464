#include "launch/rendezvous.hpp"

#include <fmt/format.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <thread>

#include "cohort/error.hpp"
#include "launch/address_store.hpp"
#include "launch/interfaces.hpp"
#include "os/interruption.hpp"
#include "os/system.hpp"
#include "os/text.hpp"

namespace cohort::detail {
namespace {

using namespace std::chrono_literals;

// It does not suggest MASTER_PORT, since torch.distributed would move to the new port too.
constexpr const char* port_advice =
    "if another job or torch.distributed holds that port, set COHORT_MASTER_PORT or the option "
    "master_port to a free one on all ranks (under `cohort run`, with env before the program)";

Fd listen_or_advise(const Endpoint& endpoint) {
  try {
    return listen_on(endpoint);
  } catch (const Error&) {
    throw Error(
        fmt::format("{}; {}", text_of(std::current_exception()),
                    endpoint.is_private ? "another process may be rank 0 of this job already"
                                        : port_advice),
        0);
  }
}

// Every rank can work out the address for itself.
class FixedRendezvous final : public Rendezvous {
 public:
  explicit FixedRendezvous(Endpoint address, bool on_every_interface = false)
      : address_(std::move(address)), on_every_interface_(on_every_interface) {}

  Fd listen(Deadline /*deadline*/) override { return listen_or_advise(fixed_listener().value()); }

  [[nodiscard]] std::optional<Endpoint> fixed_listener() const override {
    return on_every_interface_ ? Endpoint{"", address_.port} : address_;
  }

  Endpoint locate(Deadline /*deadline*/) override { return address_; }

  [[nodiscard]] std::string describe() const override {
    return address_.is_private ? "on a private socket" : "at " + address_.text();
  }

 private:
  Endpoint address_;
  bool on_every_interface_;
};

// Where rank 0 listens, in the form in which it is published: one line of words.
struct PublishedAddress {
  static constexpr std::string_view heading = "cohort-address-1";

  std::string id;
  int port = 0;  ///< 0 for a private socket, which is named after `id`.
  /// Rank 0's addresses. The list is empty if rank 0 is on the same node as the store.
  std::vector<std::string> hosts;

  [[nodiscard]] Endpoint private_socket() const { return Endpoint::private_socket("cohort-" + id); }

  [[nodiscard]] std::string text() const {
    return fmt::format("{} {} {} {} end\n", heading, id, port, join(hosts, " "));
  }

  static std::optional<PublishedAddress> parse(const std::string& text) {
    const std::vector<std::string> words = split(text, ' ');
    if (words.size() < 4 || words[0] != heading || words.back() != "end\n") return std::nullopt;
    const auto port = parse_integer(words[2]).value_or(-1);
    if (port < 0 || port > 65535) return std::nullopt;
    return PublishedAddress{words[1], static_cast<int>(port), {words.begin() + 3, words.end() - 1}};
  }
};

// Carries the address in a collective call of MPI, which happens once however often a rank reads.
class MpiStore final : public AddressStore {
 public:
  explicit MpiStore(BroadcastText broadcast)
      : AddressStore("MPI"), broadcast_(std::move(broadcast)) {}

  std::optional<std::string> exchange(const std::string& text, Deadline /*deadline*/,
                                      std::string& /*reason*/) override {
    if (!received_) received_ = broadcast_(text);
    if (!text.empty()) return text;
    if (PublishedAddress::parse(*received_)) return received_;
    throw Error("rank 0 sent no address; all ranks must run one version of cohort", 0);
  }

 private:
  BroadcastText broadcast_;
  std::optional<std::string> received_;
};

class ApplicationStore final : public AddressStore {
 public:
  explicit ApplicationStore(KeyValueStore& store)
      : AddressStore("the application's store"), store_(store) {}

  // A later scope on this store should not knock at a port that may be someone else's by then.
  ~ApplicationStore() override {
    try {
      if (has_written_) store_.set(key, withdrawn);
    } catch (...) {  // NOLINT(bugprone-empty-catch): the address's id guards against that too.
    }
  }

  std::optional<std::string> exchange(const std::string& text, Deadline /*deadline*/,
                                      std::string& reason) override {
    if (!text.empty()) {
      store_.set(key, text);
      has_written_ = true;
      return text;
    }
    reason = "it has not left its address there";
    auto found = store_.get(key);
    // A rank asks again while it is being admitted, when rank 0 may have withdrawn the address.
    if (found && found != withdrawn) last_read_ = std::move(found);
    return last_read_;
  }

 private:
  static constexpr const char* key = "cohort/address";
  static constexpr const char* withdrawn = "withdrawn";

  KeyValueStore& store_;
  bool has_written_ = false;
  std::optional<std::string> last_read_;
};

// Rank 0 listens wherever it can, and publishes its address in a store that the others read.
class StoreRendezvous final : public Rendezvous {
 public:
  struct Options {
    bool one_node = false;
    int port = 0;                           ///< 0 for any free port.
    std::optional<std::string> store_host;  ///< Set if the store is a server that all ranks reach.
    Settings settings;
    Environment environment;
  };

  StoreRendezvous(Options options, std::unique_ptr<AddressStore> store)
      : options_(std::move(options)), store_(std::move(store)) {}

  Fd listen(Deadline deadline) override {
    address_ = {random_token(), 0, {}};
    Fd listener = listen_or_advise(options_.one_node ? address_.private_socket()
                                                     : Endpoint{"", options_.port});
    if (!options_.one_node) {
      address_.port = local_endpoint(listener.get()).port;
      address_.hosts = own_addresses();
    }
    retry("rank 0 could not leave its address in", deadline, [&](Deadline limit, std::string& why) {
      return store_->exchange(address_.text(), limit, why) == address_.text();
    });
    return listener;
  }

  Endpoint locate(Deadline deadline) override {
    retry("rank 0 was not found through", deadline, [&](Deadline limit, std::string& why) {
      const auto text = store_->exchange("", limit, why);
      const auto address = PublishedAddress::parse(text.value_or(""));
      if (text) why = "it holds something other than rank 0's address";
      if (address) address_ = *address;
      return address.has_value();
    });
    const auto& [id, port, hosts] = address_;
    if (port == 0) return address_.private_socket();
    if (hosts.empty()) return {options_.store_host.value_or("127.0.0.1"), port};
    if (hosts.size() == 1) return {hosts.front(), port};
    // Rank 0 cannot know which of its networks this node is on, so try each.
    for (const std::string& host : hosts) {
      std::string reason;
      const Deadline limit = std::min(deadline, deadline_in(connect_timeout_));
      if (try_connect({host, port}, limit, reason)) return {host, port};
    }
    connect_timeout_ = std::min<Seconds>(2 * connect_timeout_, 4s);
    return {hosts.front(), port};
  }

  [[nodiscard]] std::string id() const override { return address_.id; }
  [[nodiscard]] std::string describe() const override { return "through " + store_->name; }

 private:
  [[nodiscard]] std::vector<std::string> own_addresses() const {
    constexpr std::size_t most_hosts = 32;
    const std::vector<Interface> interfaces = list_interfaces();
    if (options_.store_host) {
      // A store on this node may be known here as loopback, and elsewhere by a better name.
      const std::string toward = address_toward(*options_.store_host).value_or("127.0.0.1");
      return is_loopback(toward) ? std::vector<std::string>{} : std::vector{toward};
    }
    const auto chosen = chosen_interface(options_.settings, options_.environment, interfaces, "");
    if (chosen) return {chosen->address};
    // The address of the hostname is the likeliest to be on the cluster's network, so it goes
    // first.
    const auto named = address_toward(host_name());
    std::vector<std::string> hosts;
    for (const auto& [name, address] : interfaces) {
      if (!is_loopback(address))
        hosts.insert(address == named ? hosts.begin() : hosts.end(), address);
    }
    hosts.resize(std::min(hosts.size(), most_hosts));
    return hosts;
  }

  void retry(std::string_view failure, Deadline deadline,
             const std::function<bool(Deadline, std::string&)>& attempt) const {
    std::string reason;
    // The last attempt gets time of its own, so that its reason is not merely the deadline.
    for (Clock::duration pause = 2ms;
         !attempt(std::clamp(deadline, deadline_in(250ms), deadline_in(10s)), reason);
         pause = std::min<Clock::duration>(pause * 3 / 2, 500ms)) {
      InterruptibleStartup::check();
      if (Clock::now() >= deadline) {
        throw TimeoutError(
            fmt::format("start-up timed out: {} {}: {}", failure, store_->name, reason), 0);
      }
      std::this_thread::sleep_until(std::min(deadline, Clock::now() + pause));
    }
  }

  Options options_;
  std::unique_ptr<AddressStore> store_;
  PublishedAddress address_;
  Seconds connect_timeout_ = 500ms;
};

// Hydra, MPICH's launcher, gives a job no id. The process id of its proxy serves as one, since that
// proxy made the PMI socket of each rank on this node.
std::string hydra_proxy(const Environment& environment) {
  const auto fd = parse_integer(lookup(environment, "PMI_FD").value_or(""));
  ucred peer{};
  socklen_t size = sizeof peer;
  if (!fd || ::getsockopt(static_cast<int>(*fd), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) {
    return {};
  }
  return std::to_string(peer.pid);
}

// Anyone can list the names of private sockets, so the id, which may be the token, is hashed.
Endpoint private_socket_of(const Launch& launch, const Environment& environment) {
  const std::string job =
      launch.job_id + (launch.launcher == "mpich" ? hydra_proxy(environment) : "");
  return Endpoint::private_socket(
      fmt::format("cohort-{}-{}-{:016x}", ::geteuid(), launch.launcher, stable_hash(job)));
}

}  // namespace

std::unique_ptr<Rendezvous> make_fixed_rendezvous(Endpoint address, bool on_every_interface) {
  return std::make_unique<FixedRendezvous>(std::move(address), on_every_interface);
}

std::unique_ptr<Rendezvous> make_store_rendezvous(KeyValueStore& store, const Launch& launch,
                                                  const Settings& settings) {
  if (launch.world_size == 1) return nullptr;
  return std::make_unique<StoreRendezvous>(
      StoreRendezvous::Options{launch.one_node, 0, std::nullopt, settings, current_environment()},
      std::make_unique<ApplicationStore>(store));
}

std::unique_ptr<Rendezvous> make_rendezvous(const Launch& launch, const Settings& settings,
                                            const Environment& environment, BroadcastText broadcast,
                                            bool mpi_is_running) {
  StoreRendezvous::Options options{launch.one_node, 0, std::nullopt, settings, environment};
  const auto through = [&](std::unique_ptr<AddressStore> store) {
    return std::make_unique<StoreRendezvous>(options, std::move(store));
  };
  if (mpi_is_running) return through(std::make_unique<MpiStore>(std::move(broadcast)));
  if (launch.rendezvous_file) return through(shared_file(*launch.rendezvous_file));

  const int port = launch.master_port.value_or(default_master_port);
  const std::string host = launch.master_addr.value_or("");
  if (launch.one_node) {
    // With only RANK and WORLD_SIZE there is no job id, so the port must tell two jobs apart.
    if (!launch.port_is_chosen && launch.launcher != "env") {
      return std::make_unique<FixedRendezvous>(private_socket_of(launch, environment));
    }
    return std::make_unique<FixedRendezvous>(
        Endpoint{is_loopback(host) ? host : "127.0.0.1", port});
  }
  if (launch.master_addr) check_master(launch);
  if (launch.master_addr && launch.agent_holds_port) {
    options.store_host = host;
    return through(torchrun_store({host, port}));
  }
  if (launch.master_addr) {
    // Kubeflow and many scripts give the master's own node no better name than localhost.
    const bool spans_nodes = launch.is_in_cluster || launch.nnodes.value_or(1) > 1;
    return std::make_unique<FixedRendezvous>(
        Endpoint{host, port}, !is_loopback(host) || (spans_nodes && host == "localhost"));
  }

  options.port = launch.master_port.value_or(0);
  if (launch.horovod_store) {
    options.store_host = launch.horovod_store->host;
    return through(horovod_store(*launch.horovod_store));
  }
  const std::string advice = fmt::format(
      "rank {} of {} cannot tell where rank 0 is; set MASTER_ADDR to the host of rank 0 on all "
      "ranks{}, or give master_addr or init_method",
      launch.rank, launch.world_size, launch.how_to_pass_master);
  if (!launch.starts_mpi || !broadcast) throw Error(advice);
  return through(std::make_unique<MpiStore>([broadcast, advice](const std::string& text) {
    try {
      return broadcast(text);
    } catch (const Error&) {
      throw Error(fmt::format("{}. MPI could not carry the address: {}", advice,
                              text_of(std::current_exception())));
    }
  }));
}

std::string admission_token(const Launch& launch, const Settings& settings) {
  return settings.token.value_or(launch.job_id);
}

}  // namespace cohort::detail
