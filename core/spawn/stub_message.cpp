#include "spawn/stub_message.hpp"

#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "cohort/codec.hpp"
#include "os/frames.hpp"
#include "os/socket.hpp"
#include "os/system.hpp"
#include "os/text.hpp"

namespace cohort::detail {
namespace {

// One byte, with room for one descriptor beside it. The variables follow it, in a frame.
struct DescriptorMessage {
  DescriptorMessage() = default;
  DescriptorMessage(const DescriptorMessage&) = delete;
  DescriptorMessage& operator=(const DescriptorMessage&) = delete;

  char byte = 0;
  iovec data{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{nullptr, 0, &data, 1, control.data(), control.size(), 0};
};

}  // namespace

void send_stub_message(const Fd& worker, const Environment& environment) {
  DescriptorMessage message;
  if (const auto number = parse_integer(lookup(environment, pmi_socket_variable).value_or(""))) {
    const int descriptor = static_cast<int>(*number);
    cmsghdr* attachment = CMSG_FIRSTHDR(&message.header);
    attachment->cmsg_len = CMSG_LEN(sizeof descriptor);
    attachment->cmsg_level = SOL_SOCKET;
    attachment->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(attachment), &descriptor, sizeof descriptor);
  } else {
    message.header.msg_controllen = 0;
  }
  if (::sendmsg(worker.get(), &message.header, MSG_NOSIGNAL) == 1) {
    send_frame(worker.get(), encode(environment), deadline_in(forever));
  } else if (errno != EPIPE && errno != ECONNRESET) {
    throw_errno("cannot pass the MPI launcher's socket on to a worker");
  }
}

std::optional<StubMessage> receive_stub_message(const Fd& stub, Deadline deadline) {
  constexpr std::size_t environment_limit = 16 << 20;
  DescriptorMessage message;
  if (!wait_for(stub.get(), POLLIN, deadline) ||
      ::recvmsg(stub.get(), &message.header, MSG_CMSG_CLOEXEC) != 1) {
    return std::nullopt;
  }
  if ((message.header.msg_flags & MSG_CTRUNC) != 0) {
    errno = EMFILE;
    throw_errno("cannot take over the MPI launcher's socket");
  }
  int descriptor = -1;
  if (const cmsghdr* attachment = CMSG_FIRSTHDR(&message.header))
    std::memcpy(&descriptor, CMSG_DATA(attachment), sizeof descriptor);
  Fd pmi_socket(descriptor);
  const auto frame = receive_frame(stub.get(), environment_limit, deadline);
  if (!frame) return std::nullopt;
  return StubMessage{decode<Environment>(*frame), std::move(pmi_socket)};
}

}  // namespace cohort::detail
