#include "backends/shm/segment.hpp"

#include <poll.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <map>
#include <mutex>
#include <stdexcept>
#include <utility>

#include "cohort/detail/limits.hpp"

namespace cohort::shm {
namespace {

// Precedes a segment's id in the store. It changes with the way in which the ranks use the memory.
constexpr const char* layout_tag = "layout 2: ";

std::uint64_t id_from(const std::string& published) {
  if (published.starts_with(layout_tag))
    return std::stoull(published.substr(std::strlen(layout_tag)));
  throw std::runtime_error("rank 0 has loaded another release of this plugin");
}

[[noreturn]] void fail(const std::string& action, int code = errno) {
  throw std::runtime_error(action + ": " + detail::describe_errno(code));
}

// The kernel treats this memory as a file, and raises SIGXFSZ if it would exceed the limit on a
// file's size. So the limit is checked first.
void set_size(int memory, std::size_t bytes) {
  rlimit limit{};
  const bool too_large = ::getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes > limit.rlim_cur;
  if (!too_large && ::ftruncate(memory, static_cast<off_t>(bytes)) == 0) return;
  const int code = too_large ? EFBIG : errno;
  fail("cannot make " + std::to_string((bytes + 1023) / 1024) +
           " KiB of shared memory, which counts as a file",
       code);
}

// Owns a file descriptor. The constructor throws if the call named `action` returned none.
class Descriptor {
 public:
  Descriptor(int fd, const char* action) : fd_(fd) {
    if (fd < 0) fail(action);
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { ::close(fd_); }
  operator int() const { return fd_; }

 private:
  int fd_;
};

// The address of the socket on which rank 0 offers a segment. The leading zero byte of the path
// puts it in the abstract namespace.
struct Address {
  explicit Address(std::uint64_t id) {
    const std::string name = "cohort-shm-" + std::to_string(id);
    size = offsetof(sockaddr_un, sun_path) + 1 + name.copy(address.sun_path + 1, name.size());
  }
  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address); }

  sockaddr_un address{AF_UNIX, {}};
  socklen_t size;
};

// A socket message of one byte, with room for one attached descriptor.
struct DescriptorMessage {
  DescriptorMessage() = default;
  DescriptorMessage(const DescriptorMessage&) = delete;
  DescriptorMessage& operator=(const DescriptorMessage&) = delete;

  char byte = 0;
  iovec part{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr message = [this] {
    msghdr header{};
    header.msg_iov = &part;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
    return header;
  }();
};

Descriptor open_socket() { return {::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket"}; }

// An abstract socket has no file permissions, so both ends check who the peer is.
bool is_same_user(int connection) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return ::getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == ::geteuid();
}

void await_input(const Host& host, int fd) {
  pollfd entry{fd, POLLIN, 0};
  while (::poll(&entry, 1, 20) <= 0) host.check_job();
}

void send_descriptor_to_peers(const Host& host, const std::string& key, std::uint64_t id,
                              int memory) {
  const Descriptor listener = open_socket();
  const Address address(id);
  if (::bind(listener, address.get(), address.size) != 0 || ::listen(listener, SOMAXCONN) != 0) {
    fail("cannot listen on a private socket");
  }
  host.store_set(key, layout_tag + std::to_string(id));
  for (int served = 1; served < host.world_size();) {
    await_input(host, listener);
    const Descriptor connection(::accept4(listener, nullptr, nullptr, SOCK_CLOEXEC), "accept");
    if (!is_same_user(connection)) continue;
    DescriptorMessage transfer;
    cmsghdr* attachment = CMSG_FIRSTHDR(&transfer.message);
    attachment->cmsg_len = CMSG_LEN(sizeof memory);
    attachment->cmsg_level = SOL_SOCKET;
    attachment->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(attachment), &memory, sizeof memory);
    if (::sendmsg(connection, &transfer.message, MSG_NOSIGNAL) != 1)
      fail("cannot pass the memory on");
    ++served;
  }
  host.store_delete(key);
}

// Rank 0 closes its socket if it fails, for example at its limit on open files. Only rank 0 knows
// the cause, so this waits up to 2 s for its error to arrive, and throws that error.
void await_failure_of_rank_0(const Host& host) {
  for (int tries = 0; tries < 200; ++tries) {
    host.check_job();
    ::poll(nullptr, 0, 10);
  }
}

int receive_descriptor(const Host& host, std::uint64_t id) {
  const Descriptor connection = open_socket();
  const Address address(id);
  while (::connect(connection, address.get(), address.size) != 0) {
    const int code = errno;
    if (code == EINTR) continue;
    await_failure_of_rank_0(host);
    fail("cannot reach rank 0, with which it must share a kernel and a network namespace", code);
  }
  if (!is_same_user(connection)) throw std::runtime_error("rank 0 runs as another user");
  await_input(host, connection);
  DescriptorMessage transfer;
  const bool arrived = ::recvmsg(connection, &transfer.message, MSG_CMSG_CLOEXEC) == 1;
  const cmsghdr* attachment = CMSG_FIRSTHDR(&transfer.message);
  // The kernel drops a descriptor for which this process has no room.
  if (arrived && (transfer.message.msg_flags & MSG_CTRUNC) != 0)
    fail("cannot receive the shared memory", EMFILE);
  if (!arrived || attachment == nullptr) {
    await_failure_of_rank_0(host);
    throw std::runtime_error("rank 0 did not pass the memory on");
  }
  int memory = -1;
  std::memcpy(&memory, CMSG_DATA(attachment), sizeof memory);
  return memory;
}

struct Registry {
  std::mutex mutex;
  std::map<const void*, std::weak_ptr<const Segment>, std::greater<>> by_start;
};

// The registry is never destroyed, because an allocation may be freed while the process exits.
Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

}  // namespace

Segment::Segment(const Host& host, const std::string& key, std::size_t bytes) : bytes_(bytes) {
  const bool creates = host.rank() == 0;
  if (!creates) id_ = id_from(host.store_get(key, 64));
  const Descriptor memory(
      creates ? ::memfd_create("cohort", MFD_CLOEXEC) : receive_descriptor(host, id_),
      "memfd_create");
  if (creates) {
    if (::getentropy(&id_, sizeof id_) != 0) fail("getentropy");
    set_size(memory, bytes);
    if (host.world_size() > 1) send_descriptor_to_peers(host, key, id_, memory);
  }
  void* mapping = detail::leaves_address_space(bytes)
                      ? ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0)
                      : MAP_FAILED;
  if (mapping == MAP_FAILED)
    fail("cannot map " + std::to_string(bytes) + " bytes of shared memory");
  data_ = static_cast<std::byte*>(mapping);
}

Segment::~Segment() {
  {
    const std::lock_guard lock(registry().mutex);
    registry().by_start.erase(data_);
  }
  ::munmap(data_, bytes_);
}

void register_segment(const std::shared_ptr<const Segment>& segment) {
  const std::lock_guard lock(registry().mutex);
  registry().by_start[segment->data()] = segment;
}

std::shared_ptr<const Segment> find_segment(ConstBuffer buffer) {
  std::shared_ptr<const Segment> nearest;
  {
    const std::lock_guard lock(registry().mutex);
    const auto entry = registry().by_start.lower_bound(buffer.data());
    if (entry != registry().by_start.end()) nearest = entry->second.lock();
  }
  return nearest != nullptr && nearest->holds(buffer) ? nearest : nullptr;
}

}  // namespace cohort::shm
