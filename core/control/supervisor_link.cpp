#include "control/supervisor_link.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>

#include "os/frames.hpp"
#include "os/printing.hpp"
#include "os/records.hpp"
#include "os/socket.hpp"

namespace cohort::detail {

SupervisorLink SupervisorLink::find() {
  SupervisorLink link;
  if (const char* name = std::getenv(link_variable)) {
    const auto fd = static_cast<int>(std::strtol(name, nullptr, 10));
    if (name_of(fd) == name) link.fd_ = fd;
  }
  link.owner_ = ::getpid();
  return link;
}

void SupervisorLink::close_in_child() noexcept {
  if (const SupervisorLink link = find()) ::close(link.fd_);
}

SupervisorLink::operator bool() const noexcept { return fd_ >= 0 && owner_ == ::getpid(); }

std::string SupervisorLink::name_of(int fd) {
  struct stat status{};
  if (::fstat(fd, &status) != 0 || !S_ISSOCK(status.st_mode)) return "none";
  return fmt::format("{}:{}", fd, status.st_ino);
}

void SupervisorLink::send(const LinkMessage& message) const {
  if (*this) send_frame(fd_, encode_record(message), deadline_in(std::chrono::seconds(5)));
}

void SupervisorLink::send_cause(const Failure& failure) const {
  send(LinkCause{failure.rank, failure.message});
}

void SupervisorLink::send_result(const std::string& result) const {
  if (!*this) return;
  if (result.size() >= link_limit) {
    throw Error(
        fmt::format("the function's result has {} bytes, but the limit is 2 GiB", result.size()));
  }
  const std::string body = encode_record(LinkMessage(LinkResult{result}));
  send_frame(fd_, body, deadline_in(forever));
}

void SupervisorLink::report_lost_output() const {
  if (!*this) return;
  if (const auto loss = find_lost_output()) send(LinkLostOutput{*loss});
}

std::optional<Failure> SupervisorLink::receive_failure() const {
  if (!*this || !wait_for(fd_, POLLIN, Clock::now())) return std::nullopt;
  const auto frame = receive_frame(fd_, link_limit, deadline_in(std::chrono::seconds(1)));
  const auto cause = frame ? decode_record<LinkCause>(*frame) : std::nullopt;
  if (!cause) return std::nullopt;
  return Failure{Failure::Kind::peer, cause->rank, cause->message};
}

std::string SupervisorLink::receive_task() const {
  auto task = fd_ >= 0 ? receive_frame(fd_, link_limit, deadline_in(forever)) : std::nullopt;
  if (!task) throw Error("this process was started as a worker, but its parent sent no task");
  return std::move(*task);
}

bool SupervisorLink::is_orphaned() const {
  return fd_ >= 0 && (wait_for(fd_, 0, Clock::now()) & POLLHUP) != 0;
}

SupervisorLink::Joining::Joining(int world_size, const Settings& settings) {
  // A wrapper script had to hand the socket on. The programs that a rank starts must not get it.
  if (link_) ::fcntl(link_.fd_, F_SETFD, FD_CLOEXEC);
  link_.send(LinkJoining{link_.owner_, world_size, settings.stall_warning, settings.timeout});
}

SupervisorLink::Joining::~Joining() { link_.send(LinkJoiningOver{was_admitted_}); }

}  // namespace cohort::detail
