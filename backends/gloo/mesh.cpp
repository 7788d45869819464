#include "backends/gloo/mesh.hpp"

#include <gloo/common/logging.h>
#include <gloo/transport/address.h>
#include <gloo/transport/context.h>
#include <gloo/transport/tcp/device.h>
#include <gloo/transport/unbound_buffer.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <future>
#include <mutex>
#include <set>
#include <thread>

#include "cohort/detail/limits.hpp"

namespace cohort::gloo_backend {
namespace {

using namespace std::chrono_literals;
using gloo::transport::UnboundBuffer;

// Core enforces the timeouts. Gloo cannot wait without one, and times out at once for both 0 and
// the largest duration, so it gets ten years.
constexpr std::chrono::milliseconds no_timeout = 24h * 3650;

// Core notices a rank that fails to connect. This timeout only limits how long the thread of an
// abandoned attempt lives on. It is long because Gloo's clock also runs while the job is stopped.
// Gloo waits five times this value.
constexpr std::chrono::milliseconds connect_timeout = 1h;

// Passes the addresses of each connection's two ends through core's key-value store.
class AddressExchange {
 public:
  explicit AddressExchange(const Host& host) : rank_(host.rank()), host_(host) {}

  void publish(int peer, const std::vector<char>& address) {
    const std::lock_guard lock(mutex_);
    host_.value().store_set(key(rank_, peer), {address.data(), address.size()});
  }

  // Waits for the address that `peer` has published for this rank.
  std::vector<char> fetch(int peer) {
    const std::lock_guard lock(mutex_);
    const std::string address = host_.value().store_get(key(peer, rank_));
    host_.value().store_delete(key(peer, rank_));
    return {address.begin(), address.end()};
  }

  // Makes later calls throw. The connecting thread may outlive the `Host`, and must not use it
  // then.
  void detach_host() {
    const std::lock_guard lock(mutex_);
    host_.reset();
  }

 private:
  static std::string key(int from, int to) {
    return std::to_string(from) + '>' + std::to_string(to);
  }

  int rank_;
  std::mutex mutex_;
  std::optional<Host> host_;
};

// Gloo's own connectFullMesh has each rank fetch what every peer has published for all the others,
// so the store would send a number of bytes that grows with the cube of the number of ranks.
void connect_pairs(gloo::transport::Context& transport, AddressExchange& addresses) {
  for (int peer = 0; peer < transport.size; ++peer) {
    if (peer == transport.rank) continue;
    addresses.publish(peer, transport.createPair(peer)->address().bytes());
  }
  // Each connect waits for the other end. All ranks go in ascending order, so none waits in a
  // cycle.
  for (int peer = 0; peer < transport.size; ++peer) {
    if (peer != transport.rank) transport.getPair(peer)->connect(addresses.fetch(peer));
  }
}

// Throws unless this process can open the descriptors that the mesh needs. Otherwise Gloo would run
// out of them on its own thread while the peers are connecting, and a peer might report the broken
// connection before this rank reports the cause.
void require_descriptors(int ranks) {
  // Gloo needs one for each peer, one while it accepts a connection, and two for a new device.
  const int needed = ranks + 2;
  std::vector<int> trials;
  trials.reserve(needed);
  int error = 0;
  while (error == 0 && std::ssize(trials) < needed) {
    if (const int fd = ::eventfd(0, EFD_CLOEXEC); fd >= 0) {
      trials.push_back(fd);
    } else {
      error = errno;
    }
  }
  for (const int fd : trials) ::close(fd);
  if (error == 0) return;
  throw std::runtime_error("cannot open a socket for each of " + std::to_string(ranks) +
                           " ranks: " + detail::describe_errno(error));
}

// Calls `start`, which starts a thread. That thread inherits a mask that blocks all signals, so it
// never handles the application's. If it cannot start, the error names the resource limit.
template <class Start>
auto with_signals_blocked(const Start& start) {
  sigset_t all;
  sigset_t previous;
  sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, &previous);
  const auto restore = [](sigset_t* mask) { ::pthread_sigmask(SIG_SETMASK, mask, nullptr); };
  const std::unique_ptr<sigset_t, decltype(restore)> restorer(&previous, restore);
  try {
    return start();
  } catch (const std::system_error& error) {
    throw std::runtime_error("cannot start a thread for Gloo: " +
                             detail::describe_errno(error.code().value()));
  }
}

// Gloo's socket thread spins while another thread holds a connection's lock. If it preempts the
// holder when it wakes, it spins for a whole time slice, 4 ms. A SCHED_BATCH thread never preempts
// on waking, and the socket thread inherits the policy of the thread that makes the device. So a
// temporary thread with that policy makes it.
std::shared_ptr<gloo::transport::Device> make_device(const std::string& address) {
  const auto make = [&] {
    const sched_param no_priority{};
    ::pthread_setschedparam(::pthread_self(), SCHED_BATCH, &no_priority);
    gloo::transport::tcp::attr where;
    where.hostname = address;
    try {
      return with_signals_blocked([&] { return gloo::transport::tcp::CreateDevice(where); });
    } catch (const gloo::EnforceNotMet& error) {
      // Gloo checks errno as it lists the PCI devices, and fails if an allocation near a memory
      // limit has set it to ENOMEM.
      const std::string limit = errno == ENOMEM ? detail::name_memory_limit() : "";
      if (limit.empty()) throw;
      throw std::runtime_error(error.what() + ("; " + limit));
    }
  };
  return with_signals_blocked([&] { return std::async(std::launch::async, make); }).get();
}

}  // namespace

// Wraps Gloo's transport to keep a list of the buffers that its algorithms may wait on, so that
// `abort` can end those waits. Closing the connections is not enough, because a transfer that is in
// progress does not notice it.
class Mesh::AbortableTransport final : public gloo::transport::Context {
 public:
  explicit AbortableTransport(std::shared_ptr<gloo::transport::Context> inner)
      : Context(inner->rank, inner->size), inner_(std::move(inner)) {}

  std::unique_ptr<gloo::transport::Pair>& getPair(int peer) override {
    return inner_->getPair(peer);
  }
  std::unique_ptr<gloo::transport::Pair>& createPair(int peer) override {
    return inner_->createPair(peer);
  }
  std::unique_ptr<UnboundBuffer> createUnboundBuffer(void* data, std::size_t bytes) override {
    return std::make_unique<AbortableBuffer>(*this, inner_->createUnboundBuffer(data, bytes));
  }

  void abort() {
    {
      const std::lock_guard lock(buffers_mutex_);
      aborted_ = true;
      for (UnboundBuffer* buffer : buffers_) {
        buffer->abortWaitRecv();
        buffer->abortWaitSend();
      }
    }
    // A wait that times out is Gloo's only way to close a context's connections while it is in use.
    inner_->createUnboundBuffer(nullptr, 0)->waitRecv(1ms);
  }

 private:
  class AbortableBuffer final : public UnboundBuffer {
   public:
    AbortableBuffer(AbortableTransport& owner, std::unique_ptr<UnboundBuffer> inner)
        : UnboundBuffer(inner->ptr, inner->size), owner_(owner), inner_(std::move(inner)) {
      const std::lock_guard lock(owner_.buffers_mutex_);
      if (owner_.aborted_) throw std::runtime_error("aborted");
      owner_.buffers_.insert(inner_.get());
    }
    ~AbortableBuffer() override {
      const std::lock_guard lock(owner_.buffers_mutex_);
      owner_.buffers_.erase(inner_.get());
    }

    bool waitRecv(int* peer, std::chrono::milliseconds /*timeout*/) override {
      return throw_if_aborted(inner_->waitRecv(peer, no_timeout));
    }
    bool waitSend(int* peer, std::chrono::milliseconds /*timeout*/) override {
      return throw_if_aborted(inner_->waitSend(peer, no_timeout));
    }
    void abortWaitRecv() override { inner_->abortWaitRecv(); }
    void abortWaitSend() override { inner_->abortWaitSend(); }
    void send(int peer, std::uint64_t slot, std::size_t offset, std::size_t bytes) override {
      inner_->send(peer, slot, offset, bytes);
    }
    void recv(int peer, std::uint64_t slot, std::size_t offset, std::size_t bytes) override {
      inner_->recv(peer, slot, offset, bytes);
    }
    void recv(std::vector<int> peers, std::uint64_t slot, std::size_t offset,
              std::size_t bytes) override {
      inner_->recv(std::move(peers), slot, offset, bytes);
    }

   private:
    // A wait returns false if it was aborted. Gloo's algorithms ignore that result, and would go on
    // with data that has not arrived.
    static bool throw_if_aborted(bool result) {
      if (!result) throw std::runtime_error("aborted");
      return true;
    }

    AbortableTransport& owner_;
    std::unique_ptr<UnboundBuffer> inner_;
  };

  std::shared_ptr<gloo::transport::Context> inner_;
  std::mutex buffers_mutex_;
  std::set<UnboundBuffer*> buffers_;
  bool aborted_ = false;
};

std::shared_ptr<Mesh> Mesh::connect(const Host& host, Mesh* parent) {
  require_descriptors(host.world_size());
  const auto mesh = std::make_shared<Mesh>(host.rank(), host.world_size());
  mesh->setTimeout(connect_timeout);
  mesh->device_ = parent != nullptr ? parent->getDevice() : make_device(host.address());
  mesh->transportContext_ = mesh->device_->createContext(host.rank(), host.world_size());
  mesh->transportContext_->setTimeout(connect_timeout);

  // Connecting cannot be interrupted, so it runs on a thread that is detached if the job fails.
  const auto addresses = std::make_shared<AddressExchange>(host);
  std::packaged_task<void()> task(
      [mesh, addresses] { connect_pairs(*mesh->transportContext_, *addresses); });
  std::future<void> connected = task.get_future();
  std::thread thread = with_signals_blocked([&] { return std::thread(std::move(task)); });
  try {
    while (connected.wait_for(20ms) == std::future_status::timeout) host.check_job();
  } catch (...) {
    addresses->detach_host();
    thread.detach();
    throw;
  }
  thread.join();
  connected.get();

  mesh->abortable_ = std::make_shared<AbortableTransport>(mesh->transportContext_);
  mesh->transportContext_ = mesh->abortable_;
  return mesh;
}

void Mesh::abort() noexcept {
  try {
    abortable_->abort();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): `abort` times out on purpose.
  }
}

SigpipeBlocker::SigpipeBlocker() {
  sigemptyset(&sigpipe_);
  sigaddset(&sigpipe_, SIGPIPE);
  ::pthread_sigmask(SIG_BLOCK, &sigpipe_, &previous_);
}

SigpipeBlocker::~SigpipeBlocker() {
  if (sigismember(&previous_, SIGPIPE) != 0) return;
  const timespec no_wait{};
  ::sigtimedwait(&sigpipe_, nullptr, &no_wait);
  ::pthread_sigmask(SIG_UNBLOCK, &sigpipe_, nullptr);
}

}  // namespace cohort::gloo_backend
