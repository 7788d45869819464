#include "control/server.hpp"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <asio/io_context.hpp>
#include <asio/posix/stream_descriptor.hpp>
#include <asio/post.hpp>
#include <asio/steady_timer.hpp>
#include <atomic>
#include <deque>
#include <thread>

#include "cohort/detail/limits.hpp"
#include "control/hub.hpp"
#include "os/frames.hpp"
#include "os/keepalive.hpp"
#include "os/system.hpp"

namespace cohort::detail {
namespace {

using namespace std::chrono_literals;
using Descriptor = asio::posix::stream_descriptor;

constexpr auto hub_period = 50ms;
constexpr auto flush_patience = 1s;
// After a failed start, ranks that are still on their way get this long to come and hear why.
constexpr auto latecomer_patience = 2s;
constexpr int spare_descriptors = 16384;

bool would_block() { return errno == EAGAIN || errno == EINTR; }

// Strangers get a small share of the descriptors, which the job's backends and groups need.
Admission within_descriptor_limit(Admission admission) {
  reserve_descriptors(2 * admission.world_size);
  if (rlimit limit{}; ::getrlimit(RLIMIT_NOFILE, &limit) == 0) {
    admission.spare_strangers =
        std::clamp<std::size_t>(limit.rlim_cur / 32, 2, admission.spare_strangers);
  }
  return admission;
}

}  // namespace

class Server::Loop final : Hub::Output {
 public:
  Loop(Fd listener, const Admission& admission, std::function<void(const Failure&)> on_failure)
      : is_open_(std::max(listener.get(), 0) + (2 * admission.world_size) + spare_descriptors),
        hub_(within_descriptor_limit(admission), *this),
        node_timeout_(admission.node_timeout),
        on_failure_(std::move(on_failure)) {
    // Before any rank is accepted, since those may use up the descriptors.
    auto [ours, theirs] = socket_pair();
    own_connection_ = std::move(theirs);
    hub_.connected_to_own_rank(adopt(std::move(ours)));
    if (listener) accept_on(ranks_, std::move(listener), false);
    try {
      accept_on(observers_, listen_on(report_endpoint(::getpid())), true);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
      // Containers that share a network can share a process id. Only the report is lost.
    }
    tick();
    thread_ = start_thread("cohort-server", [this] { io_.run(); });
  }

  ~Loop() override {
    asio::post(io_, [this] {
      hub_.retire();
      stop_by_ =
          Clock::now() + (hub_.has_news_for_latecomers() ? latecomer_patience : flush_patience);
      stop_if_done();
    });
    thread_.join();
    // A process forked by the application may hold copies, which would keep these open.
    finished();
    for (const auto& [id, link] : links_) ::shutdown(link->socket.native_handle(), SHUT_RDWR);
  }

  Fd take_own_connection() { return std::move(own_connection_); }

  void close_in_child() noexcept {
    for (std::size_t fd = 0; fd < is_open_.size(); ++fd) {
      if (is_open_[fd].exchange(false)) ::close(static_cast<int>(fd));
    }
  }

 private:
  struct Link {
    Hub::Connection id;
    Descriptor socket;
    Keepalive keepalive;
    FrameReader input{hello_limit};
    std::deque<std::shared_ptr<const std::string>> output{};
    std::size_t sent = 0;  ///< Of the first frame in `output`.
    bool dropped = false;
  };
  using LinkPtr = std::shared_ptr<Link>;

  void note(Descriptor& socket, bool is_open) {
    const auto fd = static_cast<std::size_t>(socket.native_handle());
    if (fd < is_open_.size()) is_open_[fd] = is_open;
  }

  void accept_on(Descriptor& listener, Fd fd, bool observer) {
    listener.assign(fd.release());
    note(listener, true);
    accept_next(listener, observer);
  }

  void accept_next(Descriptor& listener, bool observer) {
    listener.async_wait(Descriptor::wait_read, [this, &listener, observer](std::error_code error) {
      if (error || !listener.is_open()) return;
      constexpr int flags = SOCK_CLOEXEC | SOCK_NONBLOCK;
      Fd fd(::accept4(listener.native_handle(), nullptr, nullptr, flags));
      if (!fd && (errno == EMFILE || errno == ENFILE)) {
        hub_.out_of_descriptors(describe_errno(errno), Clock::now());
        std::this_thread::sleep_for(10ms);  // The listener stays readable; do not spin on it.
      }
      if (fd && peer_is_same_user(fd.get())) {
        const Endpoint local = local_endpoint(fd.get());
        const Hub::Connection id = adopt(std::move(fd));
        hub_.connected(id, local.is_private ? "" : local.host, observer, Clock::now());
      }
      accept_next(listener, observer);
    });
  }

  Hub::Connection adopt(Fd fd) {
    const Keepalive keepalive(fd.get(), node_timeout_);
    const auto link =
        std::make_shared<Link>(Link{++last_id_, Descriptor(io_, fd.release()), keepalive});
    links_[link->id] = link;
    note(link->socket, true);
    read_next(link);
    return link->id;
  }

  void read_next(const LinkPtr& link) {
    link->socket.async_wait(Descriptor::wait_read, [this, link](std::error_code error) {
      if (link->dropped) return;
      if (!error && read_frames(*link)) {
        read_next(link);
      } else {
        link->dropped = true;
        note(link->socket, false);
        links_.erase(link->id);
        hub_.disconnected(link->id);
      }
      stop_if_done();
    });
  }

  // False if the connection has ended or sent too much.
  bool read_frames(Link& link) {
    if (link.input.read_from(link.socket.native_handle()) == FrameReader::Read::ended) {
      if (link.keepalive.explains_end(errno)) report_silences(&link);
      return false;
    }
    while (!link.dropped) {
      link.input.set_limit(hub_.limit_for(link.id));
      const auto body = link.input.next();
      if (!body) break;
      hub_.received(link.id, *body, Clock::now());
    }
    return !link.input.is_over_limit();
  }

  void write_frames(const LinkPtr& link) {
    while (!link->output.empty()) {
      const std::string_view rest = std::string_view(*link->output.front()).substr(link->sent);
      const ssize_t sent = ::send(link->socket.native_handle(), rest.data(), rest.size(),
                                  MSG_DONTWAIT | MSG_NOSIGNAL);
      if (sent < 0 && would_block()) {
        return link->socket.async_wait(Descriptor::wait_write, [this, link](std::error_code error) {
          if (!error) write_frames(link);
        });
      }
      // A broken connection is left for the reader to notice.
      link->sent += sent < 0 ? rest.size() : sent;
      if (link->sent == link->output.front()->size()) {
        link->output.pop_front();
        link->sent = 0;
      }
    }
  }

  // `lost` is a connection that the kernel has given up, or null.
  void report_silences(const Link* lost) {
    std::map<Hub::Connection, Seconds> silences;
    for (const auto& [id, link] : links_) {
      link->keepalive.look();
      const Seconds silence = link.get() == lost ? node_timeout_ : link->keepalive.silence();
      if (silence > 0s) silences[id] = silence;
    }
    next_look_ = deadline_in(Keepalive::look_period(node_timeout_));
    hub_.unheard(std::move(silences));
  }

  void tick() {
    timer_.expires_after(hub_period);
    timer_.async_wait([this](std::error_code /*error*/) {
      if (Clock::now() >= next_look_) report_silences(nullptr);
      hub_.tick(Clock::now());
      stop_if_done();
      tick();
    });
  }

  void stop_if_done() {
    if (!stop_by_) return;
    const auto is_flushed = [](const auto& entry) { return entry.second->output.empty(); };
    if (Clock::now() > *stop_by_ || (!hub_.has_news_for_latecomers() &&
                                     std::all_of(links_.begin(), links_.end(), is_flushed))) {
      io_.stop();
    }
  }

  void send(const std::vector<Hub::Connection>& to, const std::string& body) override {
    const auto frame = std::make_shared<const std::string>(make_frame(body));
    for (const Hub::Connection id : to) {
      const auto link = links_.find(id);
      if (link == links_.end()) continue;
      link->second->output.push_back(frame);
      if (link->second->output.size() == 1) write_frames(link->second);
    }
  }

  // A refusal is short, so it has gone into the socket by now.
  void drop(Hub::Connection id) override {
    if (const auto link = links_.extract(id)) {
      link.mapped()->dropped = true;
      note(link.mapped()->socket, false);
      ::shutdown(link.mapped()->socket.native_handle(), SHUT_RDWR);
    }
  }

  void failed(const Failure& failure) override { on_failure_(failure); }

  void finished() override {
    for (Descriptor* listener : {&ranks_, &observers_}) {
      if (!listener->is_open()) continue;
      ::shutdown(listener->native_handle(), SHUT_RDWR);
      note(*listener, false);
      listener->close();
    }
  }

  // By descriptor. Unlike `links_`, it can be read after a fork that caught this thread at work.
  std::vector<std::atomic<bool>> is_open_;
  asio::io_context io_{1};
  Descriptor ranks_{io_};
  Descriptor observers_{io_};
  asio::steady_timer timer_{io_};
  Hub hub_;
  Seconds node_timeout_;
  Deadline next_look_{};
  std::function<void(const Failure&)> on_failure_;
  std::map<Hub::Connection, LinkPtr> links_;
  Hub::Connection last_id_ = 0;
  std::optional<Deadline> stop_by_;
  Fd own_connection_;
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
