#include "spawn/link.hpp"

#include <fmt/core.h>
#include <poll.h>
#include <sys/stat.h>

#include <cstdlib>

#include "cohort/codec.hpp"
#include "net/socket.hpp"

namespace cohort::detail {

SupervisorLink SupervisorLink::find() {
  SupervisorLink link;
  if (const char* name = std::getenv(link_variable)) {
    const auto fd = static_cast<int>(std::strtol(name, nullptr, 10));
    if (name_of(fd) == name) link.fd_ = fd;
  }
  return link;
}

std::string SupervisorLink::name_of(int fd) {
  struct stat status{};
  if (::fstat(fd, &status) != 0 || !S_ISSOCK(status.st_mode)) return "none";
  return fmt::format("{}:{}", fd, status.st_ino);
}

void SupervisorLink::send_cause(const Failure& failure) const {
  if (fd_ < 0) return;
  Encoder out;
  out.put(LinkFrame::cause, failure.rank, failure.message);
  send_all(fd_, make_frame(out.take()), deadline_in(std::chrono::seconds(5)));
}

void SupervisorLink::send_result(const std::string& result) const {
  if (result.size() >= link_limit) {
    throw Error(
        fmt::format("the function's result has {} bytes, but the limit is 2 GiB", result.size()));
  }
  send_all(fd_, make_frame(static_cast<char>(LinkFrame::result) + result), deadline_in(forever));
}

std::string SupervisorLink::receive_task() const {
  auto task = fd_ >= 0 ? receive_frame(fd_, link_limit, deadline_in(forever)) : std::nullopt;
  if (!task) throw Error("this process was started as a worker, but its parent sent no task");
  return std::move(*task);
}

bool SupervisorLink::is_orphaned() const {
  pollfd entry{fd_, 0, 0};
  return fd_ >= 0 && ::poll(&entry, 1, 0) > 0 && (entry.revents & POLLHUP) != 0;
}

}  // namespace cohort::detail
