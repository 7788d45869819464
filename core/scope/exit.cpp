#include "scope/exit.hpp"

#include <fmt/format.h>

#include <atomic>
#include <list>
#include <map>
#include <optional>
#include <utility>

#include "control/supervisor_link.hpp"
#include "os/alarm.hpp"
#include "os/forced_exit.hpp"
#include "os/printing.hpp"
#include "os/text.hpp"

namespace cohort::detail {
namespace {

using namespace std::chrono_literals;

// How long a backend may take to find out which ranks are missing.
constexpr auto time_to_find_missing = 2s;

// A backend's `at_exit`, which may wait for the other ranks after the control plane has gone.
class ExitHook {
 public:
  ExitHook(const Backend& backend, const Settings& settings, int rank)
      : table_(backend.table), name_(backend.name), settings_(settings), rank_(rank) {}

  void run() const {
    std::list<Alarm> alarms;
    try {
      if (settings_.stall_warning < settings_.timeout) {
        alarms.emplace_back(settings_.stall_warning, [this] { warn(); });
      }
      alarms.emplace_back(settings_.timeout, [this] { time_out(); });
    } catch (const Error& error) {
      settings_.log.debug(fmt::format("no thread can watch the exit: {}", error.what()));
    }
    table_.at_exit();
    is_over_ = true;
  }

 private:
  // The ranks that have not begun to exit. There is no list if the backend cannot tell.
  using Missing = std::optional<std::vector<int>>;

  // One rank learns them, and prints for all; the others get an empty list, at the end of `limit`.
  [[nodiscard]] Missing find_missing(Seconds limit) const {
    if (table_.missing_at_exit == nullptr) return std::nullopt;
    std::vector<std::int32_t> ranks(rank_limit);
    std::size_t count = 0;
    const Deadline deadline = deadline_in(limit);
    while (!is_over_ && Clock::now() < deadline &&
           (count = table_.missing_at_exit(ranks.data(), ranks.size())) == 0) {
      std::this_thread::sleep_for(20ms);
    }
    if (count != 0 && ranks.front() < 0) return std::nullopt;
    ranks.resize(std::min(count, ranks.size()));
    return ranks;
  }

  [[nodiscard]] std::string describe(const char* state, Seconds time,
                                     const Missing& missing) const {
    std::string text =
        fmt::format("the exit of rank {} {} {}, waiting for all ranks to end the backend {}", rank_,
                    state, name_duration(time), quote(name_));
    if (!missing || missing->empty()) return text;
    return fmt::format("{}: {} {} not begun to exit", text, name_ranks(*missing),
                       missing->size() == 1 ? "has" : "have");
  }

  void warn() const {
    const Missing missing = find_missing(time_to_find_missing);
    // Where the backend cannot tell, two ranks print, since one may be the rank that is awaited.
    if (missing ? missing->empty() : rank_ >= 2) return;
    settings_.log.warning(describe("is stalled after", settings_.stall_warning, missing));
  }

  void time_out() const {
    // The rank that prints may have begun to wait nearly a whole timeout later than this one.
    const Missing missing = find_missing(settings_.timeout + time_to_find_missing);
    if (is_over_) return;
    const std::string message = describe("timed out after", settings_.timeout, missing);
    const SupervisorLink link = SupervisorLink::find();
    link.send_cause(
        {Failure::Kind::timeout, missing && !missing->empty() ? missing->front() : -1, message});
    if (!link) print_line(message);
    // MPICH's mpiexec may leave the other nodes running unless a process dies of a signal.
    force_exit(message, !link && !missing ? ExitBy::sigkill : ExitBy::status_1);
  }

  cohort_plugin table_;
  std::string name_;
  Settings settings_;
  int rank_;
  mutable std::atomic<bool> is_over_ = false;
};

// Never destroyed: the exit handler needs it.
std::map<void (*)(), ExitHook>& exit_hooks() {
  static auto* const hooks = new std::map<void (*)(), ExitHook>;
  return *hooks;
}

}  // namespace

void call_at_exit(const Backend& backend, const Settings& settings, int rank) {
  if (backend.table.at_exit == nullptr) return;
  exit_hooks().erase(backend.table.at_exit);
  exit_hooks().try_emplace(backend.table.at_exit, backend, settings, rank);
}

void run_exit_hooks() {
  // The process may be ended from inside a hook.
  flush_output();
  for (const auto& [function, hook] : std::exchange(exit_hooks(), {})) hook.run();
}

bool has_exit_hooks() noexcept { return !exit_hooks().empty(); }

void forget_exit_hooks() noexcept { exit_hooks().clear(); }

}  // namespace cohort::detail
