#include "run/meeting.hpp"

#include <fmt/format.h>
#include <poll.h>

#include <algorithm>
#include <thread>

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
constexpr auto attempt_time = 2s;

// What a node tells the host.
struct Offer {
  std::string job;  ///< With the protocol's version and the token.
  int nnodes = 0;
  int nproc = 0;
  int wanted_node_rank = 0;
  std::string name;
  std::string address;  ///< Empty for the endpoint's.
  int port = 0;
  auto fields() { return std::tie(job, nnodes, nproc, wanted_node_rank, name, address, port); }
};

// What the host answers.
struct Seat {
  std::string refusal;
  bool may_retry = false;
  int node_rank = 0;
  std::pair<int, int> other_ranks;
  std::string address;
  int port = 0;
  auto fields() { return std::tie(refusal, may_retry, node_rank, other_ranks, address, port); }
};

template <class Record>
void send_record(const Fd& connection, const Record& record) {
  send_frame(connection.get(), encode_record(record), deadline_in(attempt_time));
}

template <class Record>
std::optional<Record> receive_record(const Fd& connection) {
  const auto frame = receive_frame(connection.get(), message_limit, deadline_in(attempt_time));
  return frame ? decode_record<Record>(*frame) : std::nullopt;
}

class Attendee {
 public:
  Attendee(const Meeting& meeting, const NodePlan& plan, const Settings& settings)
      : meeting_(meeting),
        settings_(settings),
        offer_{fmt::format("cohort-nodes-1 {} {}", plan.job_id, settings.token.value_or("")),
               plan.nnodes,
               plan.nproc_per_node,
               meeting.wanted_node_rank.value_or(0),
               host_name(),
               meeting.own_address,
               meeting.master_port} {
    if (offer_.port != 0) return;
    reserved_port_ = listen_on({is_loopback(meeting.endpoint.host) ? "127.0.0.1" : "", 0});
    offer_.port = local_endpoint(reserved_port_.get()).port;
  }

  Seat attend() {
    for (auto pause = 5ms;; pause = std::min(2 * pause, 500ms)) {
      if (Fd listener = try_to_host()) return host(std::move(listener));
      std::string reason;
      if (const auto seat = call(reason)) return *seat;
      note_delay(reason + "; that address must belong to one of the job's nodes");
      std::this_thread::sleep_for(pause);
    }
  }

 private:
  struct Guest {
    Offer offer;
    Fd connection;  ///< Empty for the host itself.
  };

  [[nodiscard]] Fd try_to_host() const {
    const auto& [name, port, is_private] = meeting_.endpoint;
    if (meeting_.is_host == false) return {};
    try {
      // Only an address of this node's can be bound.
      if (!meeting_.is_host) listen_on({name, 0});
      return listen_on({is_loopback(name) && name != "localhost" ? name : "", port});
    } catch (const Error&) {
      if (meeting_.is_host) throw;
      return {};
    }
  }

  Seat host(Fd listener) {
    std::vector<Guest> guests;
    guests.push_back({offer_, {}});
    while (std::ssize(guests) < offer_.nnodes) {
      note_delay(name_guests(guests));
      Fd connection = accept_from(listener.get(), std::min(deadline_, deadline_in(1s)));
      const auto offer = connection ? receive_record<Offer>(connection) : std::nullopt;
      // A guest says nothing more, so one that can be read from has left, and may come again.
      std::erase_if(guests, [](const Guest& guest) {
        return guest.connection && wait_for(guest.connection.get(), POLLIN, Clock::now());
      });
      if (!offer) continue;
      if (offer->job != offer_.job) {
        send_record(connection,
                    refusal("the nodes there have another --rdzv-id or COHORT_TOKEN", true));
        continue;
      }
      reserve_descriptors(1);
      guests.push_back({*offer, std::move(connection)});
      if (offer->nnodes != offer_.nnodes || offer->nproc < 1 || offer->nproc > rank_limit) {
        dismiss(guests, fmt::format("--nnodes is {} on {}, but {} on {}", offer_.nnodes,
                                    quote(offer_.name), offer->nnodes, quote(offer->name)));
      }
    }
    // The workers may meet on this very port.
    listener.reset();
    return seat(guests);
  }

  static Seat refusal(std::string why, bool may_retry) {
    Seat seat;
    seat.refusal = std::move(why);
    seat.may_retry = may_retry;
    return seat;
  }

  [[noreturn]] static void dismiss(const std::vector<Guest>& guests, const std::string& why) {
    for (const Guest& guest : guests) {
      if (guest.connection) send_record(guest.connection, refusal(why, false));
    }
    throw Error(why);
  }

  // Answers every guest, and returns the host's own seat.
  static Seat seat(std::vector<Guest>& guests) {
    std::ranges::sort(guests, {}, [](const Guest& guest) {
      return std::tuple(guest.offer.wanted_node_rank, guest.connection.get() >= 0,
                        guest.offer.name);
    });
    std::int64_t total = 0;
    for (const Guest& guest : guests) total += guest.offer.nproc;
    if (total > rank_limit) {
      dismiss(guests,
              fmt::format("the nodes have {} ranks, but a job may have {}", total, rank_limit));
    }
    Seat own;
    Seat next{
        "", false, 0, {0, static_cast<int>(total)}, guests[0].offer.address, guests[0].offer.port};
    for (const Guest& guest : guests) {
      next.other_ranks.second -= guest.offer.nproc;
      if (guest.connection) {
        send_record(guest.connection, next);
      } else {
        own = next;
      }
      next.other_ranks.first += guest.offer.nproc;
      ++next.node_rank;
    }
    return own;
  }

  std::optional<Seat> call(std::string& reason) {
    const Fd connection =
        try_connect(meeting_.endpoint, std::min(deadline_, deadline_in(attempt_time)), reason);
    if (!connection) {
      if (errno == ECONNREFUSED && !is_loopback(meeting_.endpoint.host)) reason += loopback_hint;
      return std::nullopt;
    }
    Offer offer = offer_;
    const std::string toward_host = local_endpoint(connection.get()).host;
    if (offer.address.empty() && !is_loopback(toward_host)) offer.address = toward_host;
    send_record(connection, offer);
    while (!wait_for(connection.get(), POLLIN, std::min(deadline_, deadline_in(1s)))) {
      note_delay("not all have come, or what listens there is no `cohort run`");
    }
    auto seat = receive_record<Seat>(connection);
    if (seat && seat->refusal.empty()) return seat;
    if (seat && !seat->may_retry) throw Error(seat->refusal);
    reason = seat ? seat->refusal : "what listens there has hung up";
    return std::nullopt;
  }

  static std::string name_guests(const std::vector<Guest>& guests) {
    constexpr std::size_t most = 12;
    std::vector<std::string> names;
    for (std::size_t i = 0; i < std::min(guests.size(), most); ++i)
      names.push_back(guests[i].offer.name);
    return fmt::format("only {} came ({}{})", guests.size(), join(names, ", "),
                       guests.size() > most ? ", ..." : "");
  }

  void note_delay(const std::string& reason) {
    const auto text = [&](const char* state, Seconds time) {
      return fmt::format("start-up {} {}, waiting for {} nodes to meet at {}: {}", state,
                         name_duration(time), offer_.nnodes, meeting_.endpoint.text(), reason);
    };
    if (Clock::now() >= deadline_)
      throw TimeoutError(text("timed out after", settings_.startup_timeout));
    if (Clock::now() < warning_at_) return;
    settings_.log.warning(text("is stalled after", settings_.stall_warning));
    warning_at_ = Deadline::max();
  }

  const Meeting& meeting_;
  const Settings& settings_;
  Deadline deadline_ = deadline_in(settings_.startup_timeout);
  Deadline warning_at_ = deadline_in(settings_.stall_warning);
  Offer offer_;
  Fd reserved_port_;  ///< Keeps the offered port free until the meeting ends.
};

}  // namespace

NodePlan meet_other_nodes(const Meeting& meeting, NodePlan plan, const Settings& settings) {
  const Seat seat = Attendee(meeting, plan, settings).attend();
  plan.node_rank = seat.node_rank;
  plan.other_ranks = seat.other_ranks;
  plan.master_addr = seat.address.empty() ? meeting.endpoint.host : seat.address;
  plan.master_port = seat.port;
  return plan;
}

}  // namespace cohort::cli
