// Logging for applications: rank 0 to the terminal, and every rank to its own file.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <sstream>
#include <string>
#include <string_view>

#include "cohort/constants.h"

namespace cohort {
namespace detail {
class LogWriter;
}

enum class LogSeverity : std::uint8_t { debug, info, warning, error };

struct RankLoggerOptions {
  LogSeverity level = LogSeverity::info;  ///< Messages below it are dropped.
  /// If it is set, each rank appends to `<name>.rank<number>.log` in this folder, which is made.
  std::filesystem::path folder{};
};

/// Writes each line at once and in one piece, after the time, the name, the level and the world
/// rank. Standard error gets rank 0's messages, and every rank's errors.
///
/// It looks up the rank for each message, so it may be made before the scope or the spawn, and
/// follows an elastic job. Copies share their file. Any thread may log, and nothing is collective.
class COHORT_API RankLogger {
 public:
  /// Throws `Error` for a name that is empty or has a slash, or a folder that cannot be written. If
  /// a write to the file fails later, that is printed once, and the program goes on.
  explicit RankLogger(const std::string& name, const RankLoggerOptions& options = {});

  /// These join their arguments as a stream does: `info("step ", step, ": loss ", loss)`.
  void debug(const auto&... parts) const { log(LogSeverity::debug, parts...); }
  void info(const auto&... parts) const { log(LogSeverity::info, parts...); }
  void warning(const auto&... parts) const { log(LogSeverity::warning, parts...); }
  void error(const auto&... parts) const { log(LogSeverity::error, parts...); }

 private:
  void log(LogSeverity level, const auto&... parts) const {
    if (level < level_) return;
    std::ostringstream message;
    static_cast<void>((message << ... << parts));
    write(level, message.str());
  }
  void write(LogSeverity level, std::string_view message) const;

  LogSeverity level_;
  std::shared_ptr<detail::LogWriter> writer_;
};

}  // namespace cohort
