// The framing of messages on a stream socket. A frame is a 32-bit length, in this machine's byte
// order, followed by a body of that many bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "os/deadline.hpp"

namespace cohort::detail {

std::string make_frame(std::string_view body);

/// Returns false if the peer has gone or the deadline has passed.
bool send_frame(int fd, std::string_view body, Deadline deadline);

/// Queues frames for one connection, so that a peer that does not read cannot block the sender.
class FrameWriter {
 public:
  /// Takes a result of `make_frame`, which several writers may share.
  void push(std::shared_ptr<const std::string> frame) { frames_.push_back(std::move(frame)); }

  /// Sends what the socket takes without waiting. If the connection is broken, the frames are
  /// discarded, and it is left to the connection's reader to notice.
  void write_to(int fd);

  [[nodiscard]] bool empty() const { return frames_.empty(); }

 private:
  std::list<std::shared_ptr<const std::string>> frames_;
  std::size_t sent_ = 0;  ///< Of the first frame.
};

/// Collects the bytes of one connection, and cuts them into frames.
class FrameReader {
 public:
  enum class Read : std::uint8_t { some, nothing_yet, ended };

  /// `limit` is the length of the longest body that is accepted.
  explicit FrameReader(std::size_t limit) : limit_(limit) {}
  void set_limit(std::size_t limit) { limit_ = limit; }

  /// Reads from the socket once, without waiting. After `ended`, errno holds the socket's error,
  /// or 0 if the peer has closed it.
  Read read_from(int fd, std::size_t most = chunk_size);

  /// Removes the next frame and returns its body, if all of it has been read and it is accepted.
  std::optional<std::string> next();

  /// Waits for the next frame, and reads nothing beyond it. There is none if it is too long, the
  /// connection has ended, or the deadline has passed.
  std::optional<std::string> await(int fd, Deadline deadline);

  /// The length that the next frame announces, once that has been read.
  [[nodiscard]] std::optional<std::size_t> next_length() const;

  /// Whether the next frame is too long, which makes the connection useless.
  [[nodiscard]] bool is_over_limit() const { return next_length().value_or(0) > limit_; }

 private:
  static constexpr std::size_t chunk_size = 64 << 10;

  [[nodiscard]] std::size_t missing_bytes() const;

  std::size_t limit_;
  std::string input_;
  std::size_t start_ = 0;  ///< Where the next frame begins in `input_`.
};

/// `FrameReader::await` for a connection that has no reader.
inline std::optional<std::string> receive_frame(int fd, std::size_t limit, Deadline deadline) {
  return FrameReader(limit).await(fd, deadline);
}

}  // namespace cohort::detail
