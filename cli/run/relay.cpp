#include "run/relay.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <poll.h>
#include <pty.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <array>
#include <filesystem>
#include <system_error>

#include "cohort/error.hpp"
#include "net/socket.hpp"
#include "util/log.hpp"
#include "util/system.hpp"
#include "util/text.hpp"

namespace cohort::cli {
namespace {

using detail::Fd;

// A longer line is passed on in pieces, each as a line.
constexpr std::size_t longest_line = 4 << 20;

bool write_all(int fd, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(fd, bytes.data(), bytes.size());
    if (written >= 0) {
      bytes.remove_prefix(written);
    } else if (errno == EAGAIN) {
      detail::wait_for(fd, POLLOUT, detail::deadline_in(detail::forever));
    } else if (errno != EINTR) {
      return false;
    }
  }
  return true;
}

// Our end and the worker's. On a pipe the C library holds lines back until it has a block of them,
// so a worker whose output a person is watching gets a terminal.
std::pair<Fd, Fd> make_channel(int sink) {
  std::array<int, 2> ends{};
  termios modes{};
  winsize size{};
  bool made = false;
  if (::tcgetattr(sink, &modes) == 0) {
    modes.c_oflag &= ~OPOST;
    ::ioctl(sink, TIOCGWINSZ, &size);
    made = ::openpty(&ends[0], &ends[1], nullptr, &modes, &size) == 0;
  }
  if (!made && ::pipe(ends.data()) != 0) detail::throw_errno("cannot make a pipe for a worker");
  for (const int end : ends) ::fcntl(end, F_SETFD, FD_CLOEXEC);
  ::fcntl(ends[0], F_SETFL, O_NONBLOCK);
  return {Fd(ends[0]), Fd(ends[1])};
}

// On a terminal a progress bar redraws itself after each carriage return.
const char* line_ends(bool on_terminal) { return on_terminal ? "\r\n" : "\n"; }

}  // namespace

Relay::Relay(bool prefix, std::optional<std::string> log_dir)
    : prefix_(prefix), log_dir_(std::move(log_dir)) {
  std::tie(stop_sender_, stop_receiver_) = detail::socket_pair();
  std::error_code error;
  if (log_dir_) std::filesystem::create_directories(*log_dir_, error);
  if (error) {
    throw Error(fmt::format("cannot make the log folder {}: {}", detail::quote(*log_dir_),
                            error.message()));
  }
}

Relay::~Relay() {
  if (!thread_.joinable()) start();
  detail::send_all(stop_sender_.get(), "x", detail::deadline_in(detail::forever));
  thread_.join();
}

Relay::Ends Relay::add(int rank) {
  Log* log = nullptr;
  if (log_dir_) {
    log = &logs_.emplace_back();
    log->path = fmt::format("{}/rank_{}.log", *log_dir_, rank);
    log->file.reset(::open(log->path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
    if (!log->file) detail::throw_errno("cannot open " + detail::quote(log->path));
  }
  return {add_stream(STDOUT_FILENO, rank, log), add_stream(STDERR_FILENO, rank, log)};
}

void Relay::start() {
  thread_ = detail::start_thread("cohort-relay", [this] { serve(); });
}

Fd Relay::add_stream(int sink, int rank, Log* log) {
  auto [ours, theirs] = make_channel(sink);
  streams_.push_back({std::move(ours), sink, ::isatty(sink) == 1,
                      prefix_ ? fmt::format("[rank {}] ", rank) : "", log});
  return std::move(theirs);
}

void Relay::serve() {
  std::vector<pollfd> entries(streams_.size() + 1, {stop_receiver_.get(), POLLIN, 0});
  while (entries.back().revents == 0) {
    for (std::size_t i = 0; i < streams_.size(); ++i) entries[i].fd = streams_[i].source.get();
    if (::poll(entries.data(), entries.size(), -1) < 0) continue;
    for (std::size_t i = 0; i < streams_.size(); ++i) {
      if (entries[i].revents != 0) pump(streams_[i]);
    }
  }
  // A daemon that a worker left behind may write for ever, but a pipe holds only so much.
  constexpr int most_reads = 256;
  for (Stream& stream : streams_) {
    int reads = 0;
    while (stream.source && reads < most_reads && pump(stream)) ++reads;
    finish(stream);
  }
}

// Reads once. False if there was nothing.
bool Relay::pump(Stream& stream) {
  std::array<char, 1 << 16> block;
  const ssize_t got = ::read(stream.source.get(), block.data(), block.size());
  if (got <= 0) {
    if (got == 0 || errno != EAGAIN) finish(stream);
    return false;
  }
  const std::string_view fresh(block.data(), got);
  const std::size_t held = stream.pending.size();
  stream.pending += fresh;
  if (const auto last = fresh.find_last_of(line_ends(stream.on_terminal));
      last != std::string_view::npos) {
    emit(stream, held + last + 1);
  } else if (stream.pending.size() > longest_line) {
    emit(stream, longest_line);
  }
  return true;
}

// Passes on the first `size` pending bytes.
void Relay::emit(Stream& stream, std::size_t size) {
  const std::string_view bytes(stream.pending.data(), size);
  if (stream.log != nullptr && stream.log->file && !write_all(stream.log->file.get(), bytes)) {
    detail::print_line(fmt::format("{} is cut short: {}", detail::quote(stream.log->path),
                                   std::generic_category().message(errno)));
    stream.log->file.reset();
  }
  std::string lines;
  for (std::string_view rest = bytes; !rest.empty();) {
    const auto end = rest.find_first_of(line_ends(stream.on_terminal));
    const bool whole = end != std::string_view::npos;
    const std::string_view line = rest.substr(0, whole ? end + 1 : end);
    lines.append(stream.prefix).append(line).append(whole ? "" : "\n");
    rest.remove_prefix(line.size());
  }
  stream.pending.erase(0, size);
  if (stream.sink < 0 || write_all(stream.sink, lines)) return;
  if (errno != EPIPE) {
    detail::print_line("cannot pass on a worker's output: " +
                       std::generic_category().message(errno));
  }
  stream.sink = -1;
  // Unless a log still wants its output, the worker meets the broken pipe as it would without us.
  if (stream.log == nullptr) stream.source.reset();
}

void Relay::finish(Stream& stream) {
  if (!stream.pending.empty()) emit(stream, stream.pending.size());
  stream.source.reset();
}

}  // namespace cohort::cli
