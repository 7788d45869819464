// Carries the workers' output to this process's, in whole lines.
#pragma once

#include <atomic>
#include <filesystem>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "os/fd.hpp"
#include "spawn/supervisor.hpp"

namespace cohort::cli {

/// It has a thread of its own, so a reader that stalls cannot keep signals from the workers.
class Relay {
 public:
  /// The descriptors that become a worker's standard output and error.
  struct Ends {
    detail::Fd output;
    detail::Fd errors;
  };

  /// Where one of a worker's two streams goes.
  struct Route {
    bool to_console = true;
    std::string prefix{};                        ///< Before each line on the console.
    std::vector<std::filesystem::path> files{};  ///< Appended to; made with their folders.
  };

  /// Output that could not be written, as the cause of a failed job.
  struct Loss {
    std::string message;
    int exit_status;
    bool is_cause = false;  ///< Whether the job's outcome gives this loss as its failure.
  };

  Relay();
  Relay(const Relay&) = delete;
  Relay& operator=(const Relay&) = delete;
  ~Relay();

  /// Only before `start`. Throws `Error` if a file cannot be opened.
  Ends add(const Route& output, const Route& errors);

  /// New descriptors for a worker that takes the place of the one that was added as number
  /// `worker`, and has ended. Throws `Error`.
  Ends renew(std::size_t worker);

  /// Starts the thread. Output that has nowhere left to go fails the supervisor's job.
  void start(detail::Supervisor& supervisor);

  /// Passes on what the workers, which have ended, left unread. A reader that takes nothing for as
  /// long as `grace` is given up. Returns the first loss of output, if there was one.
  std::optional<Loss> finish(Seconds grace);

 private:
  struct Log {
    std::string path;
    detail::Fd file;
  };

  struct Stream {
    detail::Fd source;
    int first_sink;  ///< Unlike `sink`, it never changes.
    int sink;  ///< A standard stream of this process; -1 if there is none, or nobody reads it.
    bool on_terminal;
    std::string prefix;
    std::vector<Log*> logs;
    std::string pending{};
  };

  detail::Fd add_stream(int console, const Route& route);
  Log& open_log(const std::filesystem::path& path);
  void serve();
  bool take_renewals();
  void drain(Stream& stream);
  bool pump(Stream& stream);
  void emit(Stream& stream, std::size_t size);
  void close(Stream& stream);
  bool write_all(int fd, std::string_view bytes);
  void write_logs(Stream& stream, std::string_view bytes);
  void write_sink(Stream& stream, std::string_view lines);
  void note_loss(const Stream& stream, int sink, const std::string& destination, int error);

  std::map<std::filesystem::path, Log> logs_;
  std::vector<Stream> streams_;
  std::mutex renewing_;
  std::vector<std::pair<std::size_t, detail::Fd>> renewals_;  ///< New sources, by their streams.
  /// A pair of sockets. The main thread sends a byte to make the relay's thread renew or finish.
  /// The relay's thread sends the message of a loss that must end the job, and shuts its end when
  /// it is done.
  detail::Fd main_end_;
  detail::Fd thread_end_;
  std::optional<Loss> loss_;
  std::pair<int, int> first_sink_and_error_;  ///< Of `loss_`. The sink is -1 for a log.
  bool has_ended_job_ = false;
  bool has_ended_job_with_first_loss_ = false;
  bool is_first_cause_ = false;  ///< Whether the job had not failed before the relay ended it.
  std::atomic<bool> made_progress_ = false;
  std::atomic<bool> gives_up_ = false;
  std::thread thread_;
};

}  // namespace cohort::cli
