// Carries the workers' output to this process's, in whole lines.
#pragma once

#include <deque>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "util/fd.hpp"

namespace cohort::cli {

/// It has a thread of its own, so a reader that stalls cannot keep signals from the workers.
class Relay {
 public:
  /// Where a worker is to write.
  struct Ends {
    detail::Fd output;
    detail::Fd errors;
  };

  /// With `log_dir`, each rank's lines are also added to rank_N.log there.
  Relay(bool prefix, std::optional<std::string> log_dir);
  Relay(const Relay&) = delete;
  Relay& operator=(const Relay&) = delete;

  /// Passes on what the workers, which have ended, left unread.
  ~Relay();

  /// Only before `start`. Throws `Error` if the log cannot be opened.
  Ends add(int rank);
  void start();

 private:
  struct Log {
    std::string path;
    detail::Fd file;
  };

  struct Stream {
    detail::Fd source;
    int sink;  ///< -1 once nobody reads it.
    bool on_terminal;
    std::string prefix;
    Log* log;
    std::string pending{};
  };

  detail::Fd add_stream(int sink, int rank, Log* log);
  void serve();
  static bool pump(Stream& stream);
  static void emit(Stream& stream, std::size_t size);
  static void finish(Stream& stream);

  bool prefix_;
  std::optional<std::string> log_dir_;
  std::deque<Log> logs_;
  std::vector<Stream> streams_;
  detail::Fd stop_sender_;
  detail::Fd stop_receiver_;
  std::thread thread_;
};

}  // namespace cohort::cli
