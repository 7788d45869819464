#include "report/report.hpp"

#include <fmt/format.h>

#include <fstream>
#include <memory>
#include <set>

#include "control/server.hpp"
#include "os/frames.hpp"
#include "os/text.hpp"

namespace cohort::cli {
namespace {

using namespace detail;

// The processes in which a job's server listens for this command.
std::set<pid_t> serving_processes() {
  const std::string sample = report_endpoint(0).text();
  const std::string prefix = sample.substr(0, sample.size() - 1);
  std::set<pid_t> pids;
  std::ifstream sockets("/proc/net/unix");
  for (std::string line; std::getline(sockets, line);) {
    const auto at = line.find(prefix);
    if (at == std::string::npos) continue;
    if (const auto pid = parse_integer(line.substr(at + prefix.size())))
      pids.insert(static_cast<pid_t>(*pid));
  }
  return pids;
}

bool descends_from(pid_t pid, pid_t ancestor) {
  while (pid > 0 && pid != ancestor) {
    std::ifstream status(fmt::format("/proc/{}/status", pid));
    pid = 0;
    for (std::string word; status >> word;) {
      if (word == "PPid:") status >> pid;
    }
  }
  return pid == ancestor;
}

// Returns the report of the server in that process. None if the job is another user's, or has just
// ended.
std::optional<std::string> ask(pid_t pid) {
  const Deadline deadline = deadline_in(std::chrono::seconds(3));
  std::string reason;
  const Fd connection = try_connect(report_endpoint(pid), deadline, reason);
  if (!connection) return std::nullopt;
  send_frame(connection.get(), encode_message(Inquiry{}), deadline);
  const auto frame = receive_frame(connection.get(), frame_limit, deadline);
  if (!frame && Clock::now() < deadline) return std::nullopt;
  const auto answer = frame ? decode_message(*frame) : std::nullopt;
  if (answer && std::holds_alternative<Reply>(*answer)) return std::get<Reply>(*answer).value;
  return "rank 0 is not responding (stopped or cut off)";
}

int report(std::optional<int> wanted) {
  bool found = false;
  for (const pid_t pid : serving_processes()) {
    if (wanted && !descends_from(pid, *wanted)) continue;
    if (const auto text = ask(pid)) {
      fmt::print("process {}: {}\n", pid, *text);
      found = true;
    }
  }
  if (found) return 0;
  throw Error(
      fmt::format("no job of this user has its rank 0 {}; ask on the node where rank 0 runs",
                  wanted ? fmt::format("in process {} or below it", *wanted) : "on this node"));
}

}  // namespace

Command report_command() {
  const auto pid = std::make_shared<std::optional<int>>();
  return {
      "report",
      "Show what each rank of a running job is doing",
      {{"pid", pid.get(), "Rank 0's process, or one that started it; without it, every job here"}},
      [pid] { return report(*pid); }};
}

}  // namespace cohort::cli
