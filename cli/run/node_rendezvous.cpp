#include "run/node_rendezvous.hpp"

#include <fmt/format.h>
#include <poll.h>

#include <algorithm>
#include <numeric>
#include <thread>

#include "control/handshake.hpp"
#include "launch/interfaces.hpp"
#include "os/frames.hpp"
#include "os/records.hpp"
#include "os/system.hpp"
#include "os/text.hpp"

namespace cohort::cli {
namespace {

using namespace detail;
using namespace std::chrono_literals;

constexpr std::size_t message_limit = 4096;
constexpr auto attempt_timeout = 2s;

// What a node tells the server about itself.
struct Offer {
  int least_nodes = 0;
  int nnodes = 0;
  int nproc = 0;
  int wanted_node_rank = 0;
  std::string name;
  std::string address;  ///< Empty for the endpoint's.
  int port = 0;
  int former_size = 0;
  auto fields() {
    return std::tie(least_nodes, nnodes, nproc, wanted_node_rank, name, address, port, former_size);
  }

  [[nodiscard]] std::string name_range() const {
    return least_nodes == nnodes ? std::to_string(nnodes)
                                 : fmt::format("{}:{}", least_nodes, nnodes);
  }
};

// The server's answer: a refusal, or the node's place in the job.
struct Assignment {
  std::string refusal;
  bool is_job_running = false;  ///< If so, this node has no place but as a newcomer.
  int nnodes = 1;
  int node_rank = 0;
  std::pair<int, int> other_ranks;  ///< How many ranks are on the nodes before, and after.
  std::string address;              ///< With `port`, the master.
  int port = 0;
  int min_ranks = 1;  ///< The default of an elastic job.
  auto fields() {
    return std::tie(refusal, is_job_running, nnodes, node_rank, other_ranks, address, port,
                    min_ranks);
  }
};

template <class Record>
void send_record(const Fd& connection, const Record& record) {
  send_frame(connection.get(), encode_record(record), deadline_in(attempt_timeout));
}

template <class Record>
std::optional<Record> receive_record(const Fd& connection) {
  const auto frame = receive_frame(connection.get(), message_limit, deadline_in(attempt_timeout));
  return frame ? decode_record<Record>(*frame) : std::nullopt;
}

class RendezvousParticipant {
 public:
  RendezvousParticipant(const NodeRendezvous& rendezvous, const NodePlan& plan,
                        const Settings& settings)
      : rendezvous_(rendezvous),
        settings_(settings),
        token_(token_of_nodes(plan, settings)),
        offer_{rendezvous.least_nodes.value_or(plan.nnodes),
               plan.nnodes,
               plan.nproc_per_node,
               rendezvous.wanted_node_rank.value_or(0),
               host_name(),
               rendezvous.own_address,
               rendezvous.master_port,
               rendezvous.former_size} {
    if (offer_.port != 0) return;
    reserved_port_ = listen_on({is_loopback(rendezvous.endpoint.host) ? "127.0.0.1" : "", 0});
    offer_.port = local_endpoint(reserved_port_.get()).port;
  }

  Assignment join_others() {
    std::string last_reason;
    for (auto pause = 5ms;; pause = std::min(2 * pause, 500ms)) {
      if (Fd listener = try_to_listen()) return serve(std::move(listener));
      std::string reason;
      if (const auto assignment = ask_server(reason)) return *assignment;
      // An attempt that the deadline has cut short says nothing of the server.
      if (Clock::now() < deadline_ || last_reason.empty()) last_reason = reason;
      note_delay(last_reason + "; that address must belong to one of the job's nodes");
      std::this_thread::sleep_for(pause);
    }
  }

 private:
  struct Arrival {
    Offer offer;
    Fd connection;  ///< Empty for the server's own node.
  };

  [[nodiscard]] Fd try_to_listen() const {
    const auto& [name, port, is_private] = rendezvous_.endpoint;
    if (rendezvous_.is_server == false) return {};
    try {
      // Only an address of this node's can be bound.
      if (!rendezvous_.is_server) listen_on({name, 0});
      return listen_on({is_loopback(name) && name != "localhost" ? name : "", port});
    } catch (const Error&) {
      if (rendezvous_.is_server) throw;
      return {};
    }
  }

  Assignment serve(Fd listener) {
    std::vector<Arrival> arrivals;
    arrivals.push_back({offer_, {}});
    std::vector<Service> services{{Service::Kind::nodes}};
    // The ranks of an elastic job call here if they have lost the node that listened before.
    if (rendezvous_.least_nodes) services.push_back({Service::Kind::membership});
    for (Deadline start_at = deadline_in(rendezvous_.last_call);;) {
      const std::string doubt = find_doubt_of_restart(arrivals);
      const bool has_enough = std::ssize(arrivals) >= offer_.least_nodes && doubt.empty();
      const bool is_full = std::ssize(arrivals) >= offer_.nnodes;
      if (has_enough && (is_full || Clock::now() >= std::min(start_at, deadline_))) break;
      if (!has_enough) note_delay(name_arrivals(arrivals) + doubt);
      Fd connection =
          accept_from(listener.get(),
                      std::min({deadline_, deadline_in(1s), has_enough ? start_at : deadline_}));
      std::optional<Offer> offer;
      if (connection) {
        const Handshake handshake =
            answer_with_token(connection.get(), token_, services, deadline_in(attempt_timeout));
        const bool is_proven = handshake.state() == Handshake::State::proven;
        if (is_proven && handshake.service().kind == Service::Kind::membership)
          return as_newcomer();
        if (is_proven) offer = receive_record<Offer>(connection);
      }
      // A node sends nothing after its offer, so a readable connection has been closed. That node
      // may come again.
      std::erase_if(arrivals, [](const Arrival& arrival) {
        return arrival.connection && wait_for(arrival.connection.get(), POLLIN, Clock::now());
      });
      if (!offer || std::ssize(arrivals) >= offer_.nnodes) continue;
      start_at = deadline_in(rendezvous_.last_call);
      reserve_descriptors(1);
      arrivals.push_back({*offer, std::move(connection)});
      if (offer->name_range() != offer_.name_range() || offer->nproc < 1 ||
          offer->nproc > rank_limit) {
        refuse_all(arrivals,
                   fmt::format("--nnodes is {} on {}, but {} on {}", offer_.name_range(),
                               quote(offer_.name), offer->name_range(), quote(offer->name)));
      }
    }
    // The workers may listen on this very port.
    listener.reset();
    return assign(arrivals);
  }

  // Returns an empty text unless an earlier job may be running without these nodes.
  static std::string find_doubt_of_restart(const std::vector<Arrival>& arrivals) {
    int former_size = 0;
    std::int64_t restarted = 0;
    for (const Arrival& arrival : arrivals) {
      former_size = std::max(former_size, arrival.offer.former_size);
      if (arrival.offer.former_size != 0) restarted += arrival.offer.nproc;
    }
    if (former_size == 0 || 2 * restarted > former_size) return "";
    return fmt::format(
        ", with {} of the {} ranks that the job had, so the others may still be running", restarted,
        former_size);
  }

  // So many ranks are left as long as any `least_nodes` of these nodes are.
  [[nodiscard]] int count_least_ranks(const std::vector<Arrival>& arrivals) const {
    std::vector<int> counts(arrivals.size());
    std::ranges::transform(arrivals, counts.begin(),
                           [](const Arrival& each) { return each.offer.nproc; });
    std::ranges::sort(counts);
    return std::accumulate(counts.begin(), counts.begin() + offer_.least_nodes, 0);
  }

  [[nodiscard]] Assignment as_newcomer() const { return {"", true, 1, 0, {0, 0}, "", offer_.port}; }

  [[noreturn]] static void refuse_all(const std::vector<Arrival>& arrivals,
                                      const std::string& why) {
    for (const Arrival& arrival : arrivals) {
      if (arrival.connection)
        send_record(arrival.connection, Assignment{why, false, 1, 0, {}, "", 0});
    }
    throw Error(why);
  }

  // Answers every node, and returns the assignment of the server's own.
  Assignment assign(std::vector<Arrival>& arrivals) const {
    // An elastic job's rank 0 listens at the endpoint, so the server's node must be the first.
    const auto first = arrivals.begin() + (rendezvous_.least_nodes ? 1 : 0);
    std::ranges::sort(first, arrivals.end(), {}, [](const Arrival& arrival) {
      return std::tuple(arrival.offer.wanted_node_rank, arrival.connection.get() >= 0,
                        arrival.offer.name);
    });
    std::int64_t total = 0;
    for (const Arrival& arrival : arrivals) total += arrival.offer.nproc;
    if (total > rank_limit) {
      refuse_all(arrivals,
                 fmt::format("the nodes have {} ranks, but a job may have {}", total, rank_limit));
    }
    Assignment own;
    Assignment next{"",
                    false,
                    static_cast<int>(arrivals.size()),
                    0,
                    {0, static_cast<int>(total)},
                    arrivals[0].offer.address,
                    arrivals[0].offer.port,
                    count_least_ranks(arrivals)};
    for (const Arrival& arrival : arrivals) {
      next.other_ranks.second -= arrival.offer.nproc;
      if (arrival.connection) {
        send_record(arrival.connection, next);
      } else {
        own = next;
      }
      next.other_ranks.first += arrival.offer.nproc;
      ++next.node_rank;
    }
    return own;
  }

  // Returns a connection on which both ends have proven the token.
  Fd call_server(Service::Kind kind, std::string& reason) {
    is_other_service_ = false;
    Fd connection = try_connect(rendezvous_.endpoint,
                                std::min(deadline_, deadline_in(attempt_timeout)), reason);
    if (!connection) {
      if (errno == ECONNREFUSED && !is_loopback(rendezvous_.endpoint.host)) reason += loopback_hint;
      return {};
    }
    const Handshake handshake = call_with_token(connection.get(), token_, {kind}, [&] {
      return wait_for(connection.get(), POLLIN,
                      std::min(deadline_, deadline_in(attempt_timeout))) != 0;
    });
    if (handshake.state() == Handshake::State::proven) return connection;
    const Refusal& refusal = handshake.refusal();
    is_other_service_ = refusal.retry;
    if (handshake.state() != Handshake::State::refused) {
      reason = "what listens there is no `cohort run`";
    } else {
      reason = refusal.retry ? refusal.reason
                             : "the nodes there have another --rdzv-id, COHORT_TOKEN or release";
    }
    return {};
  }

  std::optional<Assignment> ask_server(std::string& reason) {
    const Fd connection = call_server(Service::Kind::nodes, reason);
    if (!connection) {
      // The rendezvous itself would take such a call for a sign that the job runs.
      const bool may_run = rendezvous_.least_nodes && is_other_service_;
      return may_run && call_server(Service::Kind::membership, reason)
                 ? std::optional(as_newcomer())
                 : std::nullopt;
    }
    Offer offer = offer_;
    const std::string toward_server = local_endpoint(connection.get()).host;
    if (offer.address.empty() && !is_loopback(toward_server)) offer.address = toward_server;
    send_record(connection, offer);
    while (!wait_for(connection.get(), POLLIN, std::min(deadline_, deadline_in(1s)))) {
      note_delay("not all have come");
    }
    auto assignment = receive_record<Assignment>(connection);
    if (assignment && assignment->refusal.empty()) return assignment;
    if (assignment) throw Error(assignment->refusal);
    reason = "what listens there has hung up";
    return std::nullopt;
  }

  static std::string name_arrivals(const std::vector<Arrival>& arrivals) {
    constexpr std::size_t most = 12;
    std::vector<std::string> names;
    for (std::size_t i = 0; i < std::min(arrivals.size(), most); ++i)
      names.push_back(arrivals[i].offer.name);
    return fmt::format("only {} came ({}{})", arrivals.size(), join(names, ", "),
                       arrivals.size() > most ? ", ..." : "");
  }

  void note_delay(const std::string& reason) {
    const auto text = [&](const char* state, Seconds time) {
      return fmt::format("start-up {} {}, waiting for {} node{} to meet at {}: {}", state,
                         name_duration(time), offer_.least_nodes,
                         offer_.least_nodes == 1 ? "" : "s", rendezvous_.endpoint.text(), reason);
    };
    if (Clock::now() >= deadline_)
      throw TimeoutError(text("timed out after", settings_.startup_timeout));
    if (Clock::now() < warning_at_) return;
    settings_.log.warning(text("is stalled after", settings_.stall_warning));
    warning_at_ = Deadline::max();
  }

  const NodeRendezvous& rendezvous_;
  const Settings& settings_;
  Deadline deadline_ = deadline_in(settings_.startup_timeout);
  Deadline warning_at_ = deadline_in(settings_.stall_warning);
  std::string token_;
  bool is_other_service_ = false;  ///< Whether that is why the last call was refused.
  Offer offer_;
  Fd reserved_port_;  ///< Keeps the offered port free until the rendezvous ends.
};

}  // namespace

std::string token_of_nodes(const NodePlan& plan, const Settings& settings) {
  return fmt::format("job {} token {} end", plan.job_id, settings.token.value_or(""));
}

NodePlan join_node_rendezvous(const NodeRendezvous& rendezvous, NodePlan plan,
                              const Settings& settings) {
  const Assignment assignment = RendezvousParticipant(rendezvous, plan, settings).join_others();
  if (rendezvous.least_nodes) {
    plan.elastic = {.door = rendezvous.endpoint,
                    .min_ranks = assignment.min_ranks,
                    .max_nodes = plan.nnodes,
                    .node = random_token().substr(0, 16),
                    .is_newcomer = assignment.is_job_running};
  }
  plan.nnodes = assignment.nnodes;
  plan.node_rank = assignment.node_rank;
  plan.other_ranks = assignment.other_ranks;
  plan.master_addr = assignment.address.empty() ? rendezvous.endpoint.host : assignment.address;
  plan.master_port = assignment.port;
  return plan;
}

}  // namespace cohort::cli
