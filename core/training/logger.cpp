#include "cohort/logger.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <ctime>

#include "launch/launch.hpp"
#include "os/output_file.hpp"
#include "os/printing.hpp"
#include "os/text.hpp"
#include "scope/scope.hpp"

namespace cohort {
namespace detail {
namespace {

// Outside a scope, a process has the rank that its launcher announces.
int rank_for_log() {
  if (const std::optional<int> rank = rank_in_open_scope()) return *rank;
  try {
    return detect_launch(current_environment()).rank;
  } catch (const Error&) {
    return 0;  // Opening a scope reports the bad variable, and the logger must be able to show
               // that.
  }
}

std::string local_time_now() {
  timespec now{};
  ::clock_gettime(CLOCK_REALTIME, &now);
  std::tm parts{};
  ::localtime_r(&now.tv_sec, &parts);
  std::array<char, 32> text{};
  std::strftime(text.data(), text.size(), "%F %T", &parts);
  return fmt::format("{}.{:03}", text.data(), now.tv_nsec / 1'000'000);
}

// Each line gets the prefix, so that no message can pass for another's line.
std::string prefix_lines(const std::string& prefix, std::string_view message) {
  if (message.ends_with('\n')) message.remove_suffix(1);
  std::string text = prefix;
  for (const char c : message) {
    const auto code = static_cast<unsigned char>(c);
    if (c == '\n') {
      text += c + prefix;
    } else if ((code < 0x20 && c != '\t') || code == 0x7F) {
      text += fmt::format("\\x{:02x}", code);
    } else {
      text += c;
    }
  }
  return text + '\n';
}

}  // namespace

// It holds neither a descriptor nor a lock, so a fork needs no care, and a log can be rotated.
class LogWriter {
 public:
  LogWriter(std::string name, const std::filesystem::path& folder) : name_(std::move(name)) {
    const auto is_unfit = [](unsigned char c) { return c == '/' || c < 0x20; };
    if (name_.empty() || std::ranges::any_of(name_, is_unfit))
      throw Error(fmt::format("RankLogger: {} cannot be part of a file's name", quote(name_)));
    if (folder.empty()) return;
    try {
      folder_ = resolve_folder(folder);
      check_output(file_of(rank_for_log()));
    } catch (const Error&) {
      throw Error(fmt::format("RankLogger: cannot write in {}: {}", quote(folder.native()),
                              text_of(std::current_exception())));
    }
  }

  void write(LogSeverity level, std::string_view message) {
    constexpr std::array names{"DEBUG", "INFO", "WARNING", "ERROR"};
    const int rank = rank_for_log();
    const std::string text =
        prefix_lines(fmt::format("{} {} {} rank {}: ", local_time_now(), name_,
                                 names.at(static_cast<std::size_t>(level)), rank),
                     message);
    if (rank == 0 || level == LogSeverity::error) std::fputs(text.c_str(), stderr);
    if (folder_.empty()) return;
    try {
      append_output(file_of(rank), text);
    } catch (const Error&) {
      if (has_failed_.exchange(true)) return;
      print_line(fmt::format("rank {} cannot log to {}: {}", rank, quote(file_of(rank).native()),
                             text_of(std::current_exception())));
    }
  }

 private:
  [[nodiscard]] std::filesystem::path file_of(int rank) const {
    return folder_ / fmt::format("{}.rank{}.log", name_, rank);
  }

  std::string name_;
  std::filesystem::path folder_;
  std::atomic<bool> has_failed_ = false;
};

}  // namespace detail

RankLogger::RankLogger(const std::string& name, const RankLoggerOptions& options)
    : level_(options.level), writer_(std::make_shared<detail::LogWriter>(name, options.folder)) {}

void RankLogger::write(LogSeverity level, std::string_view message) const {
  writer_->write(level, message);
}

}  // namespace cohort
