#include "launch/rendezvous.hpp"

#include <fmt/format.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <thread>

#include "cohort/error.hpp"
#include "launch/interfaces.hpp"
#include "launch/noticeboard.hpp"
#include "os/system.hpp"
#include "os/text.hpp"

namespace cohort::detail {
namespace {

using namespace std::chrono_literals;

// torch.distributed reads MASTER_PORT too, so moving that would not part the two.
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
  FixedRendezvous(Endpoint address, bool on_every_interface)
      : address_(std::move(address)), on_every_interface_(on_every_interface) {}

  Fd listen(Deadline /*deadline*/) override {
    return listen_or_advise(on_every_interface_ ? Endpoint{"", address_.port} : address_);
  }

  Endpoint locate(Deadline /*deadline*/) override { return address_; }

  [[nodiscard]] std::string describe() const override {
    return address_.is_private ? "on a private socket" : "at " + address_.text();
  }

 private:
  Endpoint address_;
  bool on_every_interface_;
};

// What rank 0 tells the others, as one line of words.
struct Notice {
  static constexpr std::string_view heading = "cohort-address-1";
  static constexpr std::size_t most_hosts = 32;

  std::string id;
  int port = 0;  ///< 0 for a private socket, which is named after `id`.
  /// Rank 0's addresses. None means that it shares a machine with the store.
  std::vector<std::string> hosts;

  [[nodiscard]] Endpoint private_socket() const { return Endpoint::private_socket("cohort-" + id); }

  [[nodiscard]] std::string text() const {
    return fmt::format("{} {} {} {} end\n", heading, id, port, join(hosts, " "));
  }

  static std::optional<Notice> parse(const std::string& text) {
    const std::vector<std::string> words = split(text, ' ');
    if (words.size() < 4 || words[0] != heading || words.back() != "end\n") return std::nullopt;
    const auto port = parse_integer(words[2]).value_or(-1);
    if (port < 0 || port > 65535) return std::nullopt;
    return Notice{words[1], static_cast<int>(port), {words.begin() + 3, words.end() - 1}};
  }
};

// Rank 0 takes any free address, and something else carries it to the others.
class AnnouncedRendezvous : public Rendezvous {
 public:
  struct Place {
    bool one_node = false;
    int port = 0;
    /// The host of the store, which every rank can reach.
    std::optional<std::string> landmark;
    Settings settings;
    Environment environment;
  };

  explicit AnnouncedRendezvous(Place place) : place_(std::move(place)) {}

  Fd listen(Deadline deadline) final {
    notice_ = {random_token(), 0, {}};
    Fd listener =
        listen_or_advise(place_.one_node ? notice_.private_socket() : Endpoint{"", place_.port});
    if (!place_.one_node) {
      notice_.port = local_endpoint(listener.get()).port;
      notice_.hosts = own_addresses();
    }
    announce(notice_, deadline);
    return listener;
  }

  Endpoint locate(Deadline deadline) final {
    notice_ = learn(deadline);
    if (notice_.port == 0) return notice_.private_socket();
    if (notice_.hosts.empty()) return {place_.landmark.value_or("127.0.0.1"), notice_.port};
    if (notice_.hosts.size() == 1) return {notice_.hosts.front(), notice_.port};
    // Rank 0 cannot know which of its networks this node is on.
    for (const std::string& host : notice_.hosts) {
      std::string reason;
      const Endpoint candidate{host, notice_.port};
      if (try_connect(candidate, std::min(deadline, deadline_in(patience_)), reason)) {
        return candidate;
      }
    }
    patience_ = std::min<Seconds>(2 * patience_, 4s);
    return {notice_.hosts.front(), notice_.port};
  }

  [[nodiscard]] std::string id() const final { return notice_.id; }

 private:
  virtual void announce(const Notice& notice, Deadline deadline) = 0;
  virtual Notice learn(Deadline deadline) = 0;

  [[nodiscard]] std::vector<std::string> own_addresses() const {
    const std::vector<Interface> interfaces = list_interfaces();
    if (place_.landmark) {
      // A store on this machine may be known here as loopback, and elsewhere by a better name.
      const std::string toward = address_toward(*place_.landmark).value_or("127.0.0.1");
      return is_loopback(toward) ? std::vector<std::string>{} : std::vector{toward};
    }
    if (const auto chosen = chosen_interface(place_.settings, place_.environment, interfaces, "")) {
      return {chosen->address};
    }
    // The address of the host's name is the likeliest to be the cluster's own.
    const auto named = address_toward(host_name());
    std::vector<std::string> hosts;
    for (const auto& [name, address] : interfaces) {
      if (!is_loopback(address))
        hosts.insert(address == named ? hosts.begin() : hosts.end(), address);
    }
    hosts.resize(std::min(hosts.size(), Notice::most_hosts));
    return hosts;
  }

  Place place_;
  Notice notice_;
  Seconds patience_ = 500ms;
};

class BoardRendezvous final : public AnnouncedRendezvous {
 public:
  BoardRendezvous(Place place, std::unique_ptr<Noticeboard> board)
      : AnnouncedRendezvous(std::move(place)), board_(std::move(board)) {}

  [[nodiscard]] std::string describe() const override { return "through " + board_->name(); }

 private:
  void announce(const Notice& notice, Deadline deadline) override {
    persist(
        "rank 0 could not leave its address in", deadline,
        [&](Deadline limit, std::string& why) { return board_->post(notice.text(), limit, why); });
  }

  Notice learn(Deadline deadline) override {
    std::optional<Notice> notice;
    persist("rank 0 was not found through", deadline, [&](Deadline limit, std::string& why) {
      const auto text = board_->read(limit, why);
      if (!text) return false;
      notice = Notice::parse(*text);
      why = "it holds something other than rank 0's address";
      return notice.has_value();
    });
    return *notice;
  }

  void persist(std::string_view failure, Deadline deadline,
               const std::function<bool(Deadline, std::string&)>& attempt) const {
    std::string reason;
    // The last attempt gets time of its own, so that its reason is not merely the deadline.
    for (Clock::duration pause = 2ms;
         !attempt(std::clamp(deadline, deadline_in(250ms), deadline_in(10s)), reason);
         pause = std::min<Clock::duration>(pause * 3 / 2, 500ms)) {
      if (Clock::now() >= deadline) {
        throw TimeoutError(
            fmt::format("start-up timed out: {} {}: {}", failure, board_->name(), reason), 0);
      }
      std::this_thread::sleep_until(std::min(deadline, Clock::now() + pause));
    }
  }

  std::unique_ptr<Noticeboard> board_;
};

class MpiRendezvous final : public AnnouncedRendezvous {
 public:
  MpiRendezvous(Place place, ShareText share)
      : AnnouncedRendezvous(std::move(place)), share_(std::move(share)) {}

  [[nodiscard]] std::string describe() const override { return "through MPI"; }

 private:
  void announce(const Notice& notice, Deadline /*deadline*/) override { share_(notice.text()); }

  // Sharing is collective, so it happens once however often the caller asks.
  Notice learn(Deadline /*deadline*/) override {
    if (!learnt_) learnt_ = Notice::parse(share_(""));
    if (!learnt_)
      throw Error("rank 0 sent no address; all ranks must run one version of cohort", 0);
    return *learnt_;
  }

  ShareText share_;
  std::optional<Notice> learnt_;
};

// Hydra gives a job no id, but its proxy made the PMI socket of each rank on this node.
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

std::string what_to_set(const Launch& launch) {
  return fmt::format(
      "rank {} of {} cannot tell where rank 0 is; set MASTER_ADDR to the host of rank 0 on all "
      "ranks{}, or give master_addr or init_method",
      launch.rank, launch.world_size, launch.how_to_pass_master);
}

ShareText with_advice(ShareText share, std::string advice) {
  return [share = std::move(share), advice = std::move(advice)](const std::string& text) {
    try {
      return share(text);
    } catch (const Error&) {
      throw Error(fmt::format("{}. MPI could not carry the address: {}", advice,
                              text_of(std::current_exception())));
    }
  };
}

}  // namespace

std::unique_ptr<Rendezvous> make_rendezvous(const Launch& launch, const Settings& settings,
                                            const Environment& environment, ShareText share,
                                            bool prefer_share) {
  AnnouncedRendezvous::Place place{launch.one_node, 0, std::nullopt, settings, environment};
  if (prefer_share) return std::make_unique<MpiRendezvous>(place, std::move(share));
  if (launch.meeting_file) {
    return std::make_unique<BoardRendezvous>(place, shared_file(*launch.meeting_file));
  }

  const int port = launch.master_port.value_or(default_master_port);
  const std::string host = launch.master_addr.value_or("");
  if (launch.one_node) {
    // Plain variables hold nothing but the port to tell two jobs apart.
    if (!launch.port_is_chosen && launch.launcher != "env") {
      return std::make_unique<FixedRendezvous>(private_socket_of(launch, environment), false);
    }
    return std::make_unique<FixedRendezvous>(Endpoint{is_loopback(host) ? host : "127.0.0.1", port},
                                             false);
  }
  if (launch.master_addr) check_master(launch);
  if (launch.master_addr && launch.agent_holds_port) {
    place.landmark = host;
    return std::make_unique<BoardRendezvous>(place, torchrun_store({host, port}));
  }
  if (launch.master_addr) {
    // Kubeflow and many scripts give the master's own node no better name than localhost.
    const bool spans_nodes = launch.has_neighbours || launch.nnodes.value_or(1) > 1;
    return std::make_unique<FixedRendezvous>(
        Endpoint{host, port}, !is_loopback(host) || (spans_nodes && host == "localhost"));
  }

  place.port = launch.master_port.value_or(0);
  if (launch.horovod_store) {
    place.landmark = launch.horovod_store->host;
    return std::make_unique<BoardRendezvous>(place, horovod_store(*launch.horovod_store));
  }
  if (!launch.starts_mpi || !share) throw Error(what_to_set(launch));
  return std::make_unique<MpiRendezvous>(place, with_advice(std::move(share), what_to_set(launch)));
}

std::string admission_token(const Launch& launch, const Settings& settings) {
  return settings.token.value_or(launch.job_id);
}

}  // namespace cohort::detail
