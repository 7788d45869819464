#include "os/frames.hpp"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <utility>

#include "os/socket.hpp"

namespace cohort::detail {

using FrameLength = std::uint32_t;

std::string make_frame(std::string_view body) {
  const auto length = static_cast<FrameLength>(body.size());
  return std::string(reinterpret_cast<const char*>(&length), sizeof length).append(body);
}

bool send_frame(int fd, std::string_view body, Deadline deadline) {
  return send_all(fd, make_frame(body), deadline);
}

void FrameWriter::write_to(int fd) {
  while (!frames_.empty()) {
    const std::string_view rest = std::string_view(*frames_.front()).substr(sent_);
    const ssize_t sent = ::send(fd, rest.data(), rest.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0 && (errno == EAGAIN || errno == EINTR)) return;
    sent_ += sent < 0 ? rest.size() : sent;
    if (sent_ < frames_.front()->size()) continue;
    frames_.pop_front();
    sent_ = 0;
  }
}

FrameReader::Read FrameReader::read_from(int fd, std::size_t most) {
  std::array<char, chunk_size> chunk;
  const ssize_t got = ::recv(fd, chunk.data(), std::min(most, chunk_size), MSG_DONTWAIT);
  if (got == 0) errno = 0;
  if (got <= 0) return errno == EAGAIN || errno == EINTR ? Read::nothing_yet : Read::ended;
  input_.erase(0, std::exchange(start_, 0));
  input_.append(chunk.data(), got);
  return Read::some;
}

std::optional<std::size_t> FrameReader::next_length() const {
  FrameLength length = 0;
  if (input_.size() - start_ < sizeof length) return std::nullopt;
  std::memcpy(&length, input_.data() + start_, sizeof length);
  return length;
}

std::size_t FrameReader::missing_bytes() const {
  const std::size_t end = start_ + sizeof(FrameLength) + next_length().value_or(0);
  return end - std::min(end, input_.size());
}

std::optional<std::string> FrameReader::next() {
  if (is_over_limit() || missing_bytes() != 0) return std::nullopt;
  const std::size_t body = start_ + sizeof(FrameLength);
  start_ = body + next_length().value_or(0);
  if (start_ < input_.size()) return input_.substr(body, start_ - body);
  // The last frame takes the buffer with it, so an idle connection holds no memory.
  std::string last = std::move(input_.erase(0, body));
  input_.clear();
  start_ = 0;
  return last;
}

std::optional<std::string> FrameReader::await(int fd, Deadline deadline) {
  while (!is_over_limit() && missing_bytes() != 0) {
    const Read read = read_from(fd, missing_bytes());
    if (read == Read::ended || (read == Read::nothing_yet && !wait_for(fd, POLLIN, deadline)))
      break;
  }
  return next();
}

}  // namespace cohort::detail
