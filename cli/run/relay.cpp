#include "run/relay.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <pty.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <filesystem>
#include <system_error>

#include "cohort/error.hpp"
#include "os/frames.hpp"
#include "os/printing.hpp"
#include "os/signals.hpp"
#include "os/socket.hpp"
#include "os/stopwatch.hpp"
#include "os/system.hpp"
#include "os/text.hpp"
#include "os/threads.hpp"

namespace cohort::cli {
namespace {

using detail::Fd;

// A longer line is passed on in chunks, each as a line.
constexpr std::size_t longest_line = 4 << 20;

// This signal interrupts the relay's thread in a write that a reader holds up. By default it is
// ignored, so handling it changes nothing else.
constexpr int interrupt_signal = SIGURG;
constexpr std::chrono::milliseconds interrupt_period{100};

void accept_interrupts() {
  struct sigaction action{};
  action.sa_handler = [](int /*signal*/) {};
  ::sigaction(interrupt_signal, &action, nullptr);
  detail::set_signal_blocked(interrupt_signal, false);
}

// Returns the relay's end and the worker's. On a pipe the C library holds lines back until it has a
// block of them, so a worker whose output a person is watching gets a terminal.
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

Relay::Relay() { std::tie(main_end_, thread_end_) = detail::socket_pair(); }

Relay::~Relay() { finish(Seconds(0)); }

Relay::Ends Relay::add(const Route& output, const Route& errors) {
  return {add_stream(STDOUT_FILENO, output), add_stream(STDERR_FILENO, errors)};
}

Relay::Ends Relay::renew(std::size_t worker) {
  const auto renew_stream = [&](std::size_t index) {
    auto [ours, theirs] = make_channel(streams_.at(index).first_sink);
    const std::lock_guard lock(renewing_);
    renewals_.emplace_back(index, std::move(ours));
    return std::move(theirs);
  };
  Ends ends{renew_stream(2 * worker), renew_stream((2 * worker) + 1)};
  detail::send_all(main_end_.get(), "r", detail::deadline_in(Seconds(0)));
  return ends;
}

void Relay::start(detail::Supervisor& supervisor) {
  thread_ = detail::start_thread("cohort-relay", [this] {
    accept_interrupts();
    serve();
    ::shutdown(thread_end_.get(), SHUT_WR);
  });
  supervisor.watch(main_end_.get(), [this, &supervisor] {
    const auto message =
        detail::receive_frame(main_end_.get(), longest_line, detail::deadline_in(detail::forever));
    is_first_cause_ = supervisor.fail(-1, message.value());
    return false;
  });
}

std::optional<Relay::Loss> Relay::finish(Seconds grace) {
  if (!thread_.joinable()) return loss_;
  detail::send_all(main_end_.get(), "x", detail::deadline_in(detail::forever));
  detail::Stopwatch without_progress;
  while (!detail::wait_for(main_end_.get(), POLLRDHUP, detail::deadline_in(interrupt_period))) {
    if (made_progress_.exchange(false)) without_progress = {};
    if (without_progress.elapsed() >= grace) gives_up_ = true;
    ::pthread_kill(thread_.native_handle(), interrupt_signal);
  }
  thread_.join();
  if (loss_) loss_->is_cause = is_first_cause_ && has_ended_job_with_first_loss_;
  return loss_;
}

Fd Relay::add_stream(int console, const Route& route) {
  std::vector<Log*> logs;
  logs.reserve(route.files.size());
  for (const std::filesystem::path& path : route.files) logs.push_back(&open_log(path));
  const int sink = route.to_console ? console : -1;
  auto [ours, theirs] = make_channel(sink);
  streams_.push_back(
      {std::move(ours), sink, sink, ::isatty(sink) == 1, route.prefix, std::move(logs)});
  return std::move(theirs);
}

Relay::Log& Relay::open_log(const std::filesystem::path& path) {
  Log& log = logs_[path];
  if (log.file) return log;
  std::error_code error;
  std::filesystem::create_directories(path.parent_path(), error);
  if (error) {
    throw Error(fmt::format("cannot make the log folder {}: {}",
                            detail::quote(path.parent_path().native()), error.message()));
  }
  log.path = path;
  log.file.reset(::open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  if (!log.file) detail::throw_errno("cannot open " + detail::quote(log.path));
  return log;
}

void Relay::serve() {
  std::vector<pollfd> entries(streams_.size() + 1, {thread_end_.get(), POLLIN, 0});
  while (entries.back().revents == 0 || take_renewals()) {
    for (std::size_t i = 0; i < streams_.size(); ++i) entries[i].fd = streams_[i].source.get();
    entries.back().revents = 0;
    if (::poll(entries.data(), entries.size(), -1) < 0) continue;
    for (std::size_t i = 0; i < streams_.size(); ++i) {
      if (entries[i].revents != 0) pump(streams_[i]);
    }
  }
  for (Stream& stream : streams_) drain(stream);
}

// Reads one byte from the main thread. Returns false if that asks this thread to finish.
bool Relay::take_renewals() {
  char request = 0;
  detail::receive_all(thread_end_.get(), &request, 1, detail::deadline_in(detail::forever));
  std::unique_lock lock(renewing_);
  auto renewals = std::exchange(renewals_, {});
  lock.unlock();
  for (auto& [index, source] : renewals) {
    drain(streams_[index]);
    streams_[index].source = std::move(source);
  }
  return request == 'r';
}

void Relay::drain(Stream& stream) {
  // A daemon that a worker left behind may write for ever, but a pipe holds only so much.
  constexpr int most_reads = 256;
  int reads = 0;
  while (stream.source && reads < most_reads && pump(stream)) ++reads;
  close(stream);
}

// Reads once. False if there was nothing.
bool Relay::pump(Stream& stream) {
  std::array<char, 1 << 16> block;
  const ssize_t got = ::read(stream.source.get(), block.data(), block.size());
  if (got <= 0) {
    if (got == 0 || (errno != EAGAIN && errno != EINTR)) close(stream);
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
  write_logs(stream, bytes);
  std::string lines;
  for (std::string_view rest = bytes; !rest.empty();) {
    const auto end = rest.find_first_of(line_ends(stream.on_terminal));
    const bool whole = end != std::string_view::npos;
    const std::string_view line = rest.substr(0, whole ? end + 1 : end);
    lines.append(stream.prefix).append(line).append(whole ? "" : "\n");
    rest.remove_prefix(line.size());
  }
  stream.pending.erase(0, size);
  write_sink(stream, lines);
}

void Relay::close(Stream& stream) {
  if (!stream.pending.empty()) emit(stream, stream.pending.size());
  stream.source.reset();
}

// False with errno set if it fails; ETIMEDOUT means that the reader was given up.
bool Relay::write_all(int fd, std::string_view bytes) {
  while (true) {
    const ssize_t written = ::write(fd, bytes.data(), bytes.size());
    if (written > 0) {
      bytes.remove_prefix(written);
      made_progress_ = true;
    }
    if (bytes.empty()) return true;
    if (written < 0 && errno != EAGAIN && errno != EINTR) return false;
    if (written < 0 && gives_up_) break;
    if (written < 0 && errno == EAGAIN)
      detail::wait_for(fd, POLLOUT, detail::deadline_in(interrupt_period));
  }
  errno = ETIMEDOUT;
  return false;
}

void Relay::write_logs(Stream& stream, std::string_view bytes) {
  for (Log* log : stream.logs) {
    if (!log->file || write_all(log->file.get(), bytes)) continue;
    const int error = errno;
    log->file.reset();
    note_loss(stream, -1, detail::quote(log->path), error);
  }
}

void Relay::write_sink(Stream& stream, std::string_view lines) {
  if (stream.sink < 0 || write_all(stream.sink, lines)) return;
  const int error = errno;
  const int sink = std::exchange(stream.sink, -1);
  // Each of the other streams would wait for the same reader in turn.
  for (Stream& other : streams_) {
    if (other.sink == sink && error == ETIMEDOUT) other.sink = -1;
  }
  note_loss(stream, sink, sink == STDOUT_FILENO ? "standard output" : "standard error", error);
  // Unless a log still wants its output, the worker gets the broken pipe as it would without a
  // relay.
  if (error == EPIPE && stream.logs.empty()) stream.source.reset();
}

void Relay::note_loss(const Stream& stream, int sink, const std::string& destination, int error) {
  const std::string message = fmt::format(
      "cannot write the workers' output to {}: {}", destination,
      error == ETIMEDOUT ? "its reader has stalled" : std::generic_category().message(error));
  const bool is_first = !loss_;
  if (is_first) {
    loss_ = {message, error == EPIPE ? 128 + SIGPIPE : 1};
    first_sink_and_error_ = {sink, error};
  }
  if (error == ETIMEDOUT || (error == EPIPE && stream.logs.empty())) return;
  const auto works = [](const Log* log) { return log->file.get() >= 0; };
  if (stream.sink >= 0 || std::ranges::any_of(stream.logs, works)) {
    if (is_first) detail::print_line("warning: " + message);
  } else if (!std::exchange(has_ended_job_, true)) {
    // Streams share their sink, so several may meet the same loss.
    has_ended_job_with_first_loss_ =
        is_first || (sink >= 0 && first_sink_and_error_ == std::pair(sink, error));
    detail::send_frame(thread_end_.get(), message, detail::deadline_in(detail::forever));
  }
}

}  // namespace cohort::cli
