#include "control/server.hpp"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <thread>
#include <unordered_map>
#include <utility>

#include "cohort/detail/limits.hpp"
#include "control/handshake.hpp"
#include "control/hub.hpp"
#include "os/frames.hpp"
#include "os/keepalive.hpp"
#include "os/private_descriptors.hpp"
#include "os/system.hpp"
#include "os/threads.hpp"

namespace cohort::detail {
namespace {

using namespace std::chrono_literals;

constexpr auto hub_period = 50ms;
constexpr auto flush_grace = 1s;
// After a failed start, ranks that have yet to connect get this long to come and learn the cause.
constexpr auto latecomer_grace = 2s;
// How far beyond the ranks' own descriptors the numbers of the server's sockets may lie.
constexpr int spare_descriptors = 16384;

// Unauthenticated connections get a small share of the descriptors, which backends need too.
Admission within_descriptor_limit(Admission admission) {
  reserve_descriptors(2 * admission.world_size);
  if (rlimit limit{}; ::getrlimit(RLIMIT_NOFILE, &limit) == 0) {
    admission.spare_connections =
        std::clamp<std::size_t>(limit.rlim_cur / 32, 2, admission.spare_connections);
  }
  return admission;
}

}  // namespace

// Only the loop's thread uses its members, from the end of the constructor until it is joined.
class Server::Loop final : Hub::Output {
 public:
  Loop(Fd listener, const Admission& admission, std::function<void(const Failure&)> on_failure)
      : sockets_(std::max(listener.get(), 0) + (2 * admission.world_size) + spare_descriptors),
        hub_(within_descriptor_limit(admission), *this),
        admission_(admission),
        on_failure_(std::move(on_failure)),
        rank_listener_(std::move(listener)) {
    if (!epoll_ || !stop_event_) throw_errno("cannot start the job's server");
    watch(stop_event_, stop_key);
    // This comes before any rank is accepted, since those may use up the descriptors.
    auto [ours, theirs] = socket_pair();
    own_connection_ = std::move(theirs);
    hub_.connected_to_own_rank(adopt(std::move(ours)));
    if (rank_listener_) watch(rank_listener_, rank_listener_key);
    try {
      report_listener_ = listen_on(report_endpoint(::getpid()));
      watch(report_listener_, report_listener_key);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
      // Containers that share a network can share a process id. Only the report is lost.
    }
    thread_ = start_thread("cohort-server", [this] { run(); });
  }

  ~Loop() override {
    ::eventfd_write(stop_event_.get(), 1);
    thread_.join();
    finished();
    for (auto& [id, link] : links_) close(link.socket);
  }

  Fd take_own_connection() { return std::move(own_connection_); }

  void close_in_child() noexcept { sockets_.close_in_child(); }

 private:
  // An epoll event carries one of these keys, or a connection's id. Ids are never reused, so an
  // event for a connection that has been dropped finds nothing.
  static constexpr std::uint64_t stop_key = 0;
  static constexpr std::uint64_t rank_listener_key = 1;
  static constexpr std::uint64_t report_listener_key = 2;

  struct Link {
    Keepalive keepalive;
    Fd socket;
    std::optional<Handshake> handshake{};  ///< Until the other end has proven the token.
    FrameReader input{hello_limit};
    FrameWriter output{};
    bool awaits_room = false;  ///< Whether epoll also reports that the socket can be written.
  };

  void run() {
    std::array<epoll_event, 256> events;
    Deadline next_tick = Clock::now() + hub_period;
    while (!is_done()) {
      const int count =
          ::epoll_wait(epoll_.get(), events.data(), events.size(), milliseconds_until(next_tick));
      // The process was stopped. What has arrived meanwhile must be read before anything times out.
      if (count < 0) continue;
      for (int i = 0; i < count; ++i) dispatch(events[i].data.u64, events[i].events);
      if (Clock::now() < next_tick) continue;
      if (Clock::now() >= next_keepalive_check_) report_silences(nullptr);
      hub_.tick(Clock::now());
      next_tick = Clock::now() + hub_period;
    }
  }

  void dispatch(std::uint64_t key, std::uint32_t events) {
    if (key == stop_key) return begin_to_stop();
    if (key == rank_listener_key) return accept(rank_listener_, false);
    if (key == report_listener_key) return accept(report_listener_, true);
    if ((events & EPOLLOUT) != 0) write_frames(key);
    if ((events & ~EPOLLOUT) != 0 && !read_frames(key)) {
      drop(key);
      hub_.disconnected(key);
    }
  }

  void begin_to_stop() {
    eventfd_t count = 0;
    ::eventfd_read(stop_event_.get(), &count);
    hub_.shut_down();
    stop_by_ = Clock::now() + (hub_.has_news_for_latecomers() ? latecomer_grace : flush_grace);
  }

  [[nodiscard]] bool is_done() const {
    if (!stop_by_) return false;
    const auto is_flushed = [](const auto& entry) { return entry.second.output.empty(); };
    return Clock::now() > *stop_by_ ||
           (!hub_.has_news_for_latecomers() && std::ranges::all_of(links_, is_flushed));
  }

  void accept(const Fd& listener, bool is_observer) {
    if (!listener) return;
    Fd fd(::accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (!fd && (errno == EMFILE || errno == ENFILE)) {
      hub_.out_of_descriptors(describe_errno(errno), Clock::now());
      std::this_thread::sleep_for(10ms);  // The listener stays readable; do not spin on it.
    }
    if (!fd || !peer_is_same_user(fd.get())) return;
    const Endpoint local = local_endpoint(fd.get());
    const ConnectionId id = adopt(std::move(fd));
    if (!is_observer) {
      links_.at(id).handshake = Handshake::as_answerer(
          admission_.token, {{Service::Kind::server, admission_.rendezvous_id}}, random_token());
    }
    hub_.connected(id, local.is_private ? "" : local.host, is_observer, Clock::now());
  }

  ConnectionId adopt(Fd fd) {
    watch(fd, ++last_id_);
    links_.emplace(last_id_, Link{Keepalive(fd.get(), admission_.node_timeout), std::move(fd)});
    return last_id_;
  }

  // Returns false if the connection has ended or has announced too long a frame. The link is looked
  // up anew after each message, since the hub may drop it.
  bool read_frames(ConnectionId id) {
    Link* link = find(id);
    if (link != nullptr && link->input.read_from(link->socket.get()) == FrameReader::Read::ended) {
      if (link->keepalive.explains_end(errno)) report_silences(link);
      return false;
    }
    for (; link != nullptr; link = find(id)) {
      link->input.set_limit(hub_.limit_for(id));
      const auto body = link->input.next();
      if (!body) return !link->input.is_over_limit();
      if (!link->handshake) {
        hub_.received(id, *body, Clock::now());
      } else if (!continue_handshake(id, link->handshake, *body)) {
        return false;
      }
    }
    return true;
  }

  // Returns false if the handshake has failed.
  bool continue_handshake(ConnectionId id, std::optional<Handshake>& handshake,
                          const std::string& body) {
    if (const auto reply = handshake.value().receive(body)) send({id}, *reply);
    const Handshake::State state = handshake.value().state();
    if (state == Handshake::State::proven) handshake.reset();
    return state == Handshake::State::proven || state == Handshake::State::pending;
  }

  void write_frames(ConnectionId id) {
    Link* link = find(id);
    if (link == nullptr) return;
    link->output.write_to(link->socket.get());
    const bool awaits_room = !link->output.empty();
    if (std::exchange(link->awaits_room, awaits_room) == awaits_room) return;
    epoll_event event{awaits_room ? EPOLLIN | EPOLLOUT : std::uint32_t{EPOLLIN}, {.u64 = id}};
    ::epoll_ctl(epoll_.get(), EPOLL_CTL_MOD, link->socket.get(), &event);
  }

  // `lost` is a connection that the kernel has given up, or null.
  void report_silences(const Link* lost) {
    std::map<ConnectionId, Seconds> silences;
    for (auto& [id, link] : links_) {
      link.keepalive.look();
      const Seconds silence = &link == lost ? admission_.node_timeout : link.keepalive.silence();
      if (silence > 0s) silences[id] = silence;
    }
    next_keepalive_check_ = deadline_in(Keepalive::look_period(admission_.node_timeout));
    hub_.set_silences(std::move(silences));
  }

  Link* find(ConnectionId id) {
    const auto found = links_.find(id);
    return found != links_.end() ? &found->second : nullptr;
  }

  void watch(const Fd& fd, std::uint64_t key) {
    epoll_event event{EPOLLIN, {.u64 = key}};
    if (::epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd.get(), &event) != 0)
      throw_errno("cannot watch a socket of the job's server");
    sockets_.add(fd);
  }

  // A process that the application has forked may hold a copy of the socket. Closing alone would
  // then leave it both connected and in the epoll set.
  void close(Fd& socket) {
    if (socket) ::shutdown(socket.get(), SHUT_RDWR);
    release(socket);
  }

  void release(Fd& socket) {
    if (!socket) return;
    ::epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, socket.get(), nullptr);
    sockets_.remove(socket);
    socket.reset();
  }

  void send(const std::vector<ConnectionId>& to, const std::string& body) override {
    const auto frame = std::make_shared<const std::string>(make_frame(body));
    for (const ConnectionId id : to) {
      Link* link = find(id);
      if (link == nullptr) continue;
      link->output.push(frame);
      if (!link->awaits_room) write_frames(id);
    }
  }

  // Only a refusal precedes a drop. It is short, so it has gone into the socket by now.
  void drop(ConnectionId id) override {
    if (const auto link = links_.extract(id)) close(link.mapped().socket);
  }

  void failed(const Failure& failure) override { on_failure_(failure); }

  void finished() override {
    stop_admitting();
    close(report_listener_);
  }

  void stop_admitting() override {
    admission_.shares_listener ? release(rank_listener_) : close(rank_listener_);
  }

  PrivateDescriptors sockets_;
  Hub hub_;
  Admission admission_;
  std::function<void(const Failure&)> on_failure_;
  Fd epoll_{::epoll_create1(EPOLL_CLOEXEC)};
  Fd stop_event_{::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
  Fd rank_listener_;
  Fd report_listener_;
  Fd own_connection_;
  std::unordered_map<ConnectionId, Link> links_;
  ConnectionId last_id_ = report_listener_key;
  Deadline next_keepalive_check_{};
  std::optional<Deadline> stop_by_;
  std::thread thread_;
};

Server::Server(Fd listener, const Admission& admission,
               std::function<void(const Failure&)> on_failure)
    : loop_(std::make_unique<Loop>(std::move(listener), admission, std::move(on_failure))) {}

Server::~Server() = default;

Fd Server::take_own_connection() { return loop_->take_own_connection(); }

void Server::close_in_child() noexcept { loop_->close_in_child(); }

Endpoint report_endpoint(pid_t pid) {
  return Endpoint::private_socket("cohort-report-" + std::to_string(pid));
}

}  // namespace cohort::detail
