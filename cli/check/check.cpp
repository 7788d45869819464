#include "check/check.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>

#include "check/device_memory.hpp"
#include "check/faults.hpp"
#include "check/shared.hpp"
#include "check/suite.hpp"
#include "cohort/cohort.hpp"
#include "os/environment.hpp"
#include "os/text.hpp"

namespace cohort::cli {
namespace {

using check::Note;
using check::Pass;
using check::Row;

struct CheckRequest {
  std::string backend;
  std::optional<int> nproc;
  std::optional<std::string> timeout;
  std::vector<std::string> only;
  bool fallbacks = false;
  bool huge = false;
  bool device = false;
};

struct RowResult {
  std::atomic<int> ranks_inside;
  Note verdict;
  Note failure;
};

// What the ranks have found. Spawned ones share it with their parent.
struct Board {
  Note title;
  Note remark;
  std::atomic<int> ranks;
  std::atomic<int> ranks_on_node;
  std::array<RowResult, 64> results;
};

std::vector<Row> choose_rows(const CheckRequest& request) {
  if (request.only.empty()) return check::suite(request.huge);
  std::vector<Row> rows = check::suite(true);
  std::vector<std::string> names;
  names.reserve(rows.size());
  for (const Row& row : rows) names.push_back(row.name);
  for (const std::string& name : request.only) {
    if (std::count(names.begin(), names.end(), name) != 0) continue;
    throw Error(
        fmt::format("check has no row {}{}", detail::quote(name), detail::suggest(name, names)));
  }
  std::erase_if(rows, [&](const Row& row) {
    return std::count(request.only.begin(), request.only.end(), row.name) == 0 &&
           !(request.huge && row.name == "huge_counts");
  });
  return rows;
}

Options options_for(const CheckRequest& request, Pass pass) {
  Options options{.nproc_per_node = request.nproc};
  if (request.timeout) {
    options.settings["timeout"] = *request.timeout;
  } else if (!detail::lookup(detail::current_environment(), "COHORT_TIMEOUT")) {
    options.timeout = Seconds(request.huge ? 300 : 30);
  }
  if (request.fallbacks) options.settings["force_fallbacks"] = "on";
  if (pass == Pass::direct) options.settings["checks"] = "off";
  return options;
}

void run_rows(const std::vector<Row>& rows, Pass pass, bool on_device, Board& board) {
  const Communicator comm = world();
  const int ranks = comm.get_world_size();
  const auto memory = on_device ? check::make_device_memory() : std::make_unique<check::Memory>();
  board.title.set(fmt::format("{} with {} rank{}", comm.backend(), ranks, ranks == 1 ? "" : "s"));
  board.ranks = ranks;
  board.ranks_on_node = comm.get_nproc_per_node();
  if (!on_device && comm.device() != Device{}) {
    board.remark.set(fmt::format(
        "Host buffers go over a host backend beside {0}. Pass --device to check {0} itself.\n",
        comm.backend()));
  }
  std::vector<std::string> failures(rows.size());
  for (std::size_t i = 0; i < rows.size(); ++i) {
    if (rows[i].fault || (pass == Pass::direct && !rows[i].has_direct_pass)) continue;
    RowResult& result = board.results.at(i);
    const auto fail = [&](const std::string& text) {
      result.failure.set(text);
      if (failures[i].empty()) failures[i] = text;
    };
    check::Context context{comm, *memory, pass, fail};
    ++result.ranks_inside;
    rows[i].run(context);
    // Also keeps the ranks in one row at a time, so that a crash or a hang is laid to that row.
    comm.barrier();
    result.verdict.set(context.verdict);
    --result.ranks_inside;
  }
  // Ranks that a launcher started share no board.
  for (const auto& theirs : comm.all_gather_value(failures)) {
    for (std::size_t i = 0; i < std::min(theirs.size(), rows.size()); ++i) {
      if (!theirs[i].empty()) board.results.at(i).failure.set(theirs[i]);
    }
  }
}

void run_fault_rows(const CheckRequest& request, const std::vector<Row>& rows, bool spawns,
                    Board& board) {
  for (std::size_t i = 0; i < rows.size(); ++i) {
    const std::optional<check::Fault> fault = rows[i].fault;
    if (!fault) continue;
    RowResult& result = board.results.at(i);
    if (board.ranks == 1) {
      result.verdict.set("skipped: it needs two ranks");
    } else if (request.fallbacks) {
      result.verdict.set("skipped: it runs only without --fallbacks");
    } else if (!spawns || board.ranks_on_node != board.ranks) {
      result.verdict.set(
          "skipped: it needs a job of its own; use -n on one node, with no launcher");
    } else {
      const auto [has_failed, text] = check::check_fault(
          *fault, request.backend, options_for(request, Pass::full), request.device);
      (has_failed ? result.failure : result.verdict).set(text);
    }
  }
}

std::vector<std::string> failed_rows(const std::vector<Row>& rows, const Board& board) {
  std::vector<std::string> names;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    if (!board.results.at(i).failure.get().empty()) names.push_back(rows[i].name);
  }
  return names;
}

void print_table(const std::vector<Row>& rows, const Board& board, const std::string& error) {
  std::string text;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    const std::string failure = board.results.at(i).failure.get();
    std::string verdict = board.results.at(i).verdict.get();
    if (verdict.empty()) verdict = "not run";
    text +=
        fmt::format("{:<18}{}\n", rows[i].name, failure.empty() ? verdict : "failed: " + failure);
  }
  const std::vector<std::string> failed = failed_rows(rows, board);
  std::string outcome = failed.empty() ? "passed" : "failed " + detail::join(failed, ", ");
  if (!error.empty()) outcome = (failed.empty() ? "failed" : outcome) + "; the job ended: " + error;
  fmt::print("{}\n{}{}: {}\n", text, board.remark.get(), board.title.get(), outcome);
}

// The error goes to the last row that a rank is still in; a slow rank may linger in the one before.
bool blame_open_row(Board& board, const std::string& error) {
  const auto open = std::find_if(board.results.rbegin(), board.results.rend(),
                                 [](const RowResult& result) { return result.ranks_inside > 0; });
  if (open == board.results.rend()) return false;
  open->failure.set(error);
  return true;
}

int run_check(const CheckRequest& request) {
  const std::vector<Row> rows = choose_rows(request);
  const std::shared_ptr<Board> board = check::share_with_forks<Board>();
  bool prints = true;
  bool spawns = false;
  std::string error;
  try {
    for (const Pass pass : {Pass::direct, Pass::full}) {
      const auto is_direct = [](const Row& row) { return row.has_direct_pass; };
      if (pass == Pass::direct && std::none_of(rows.begin(), rows.end(), is_direct)) continue;
      Parallel parallel(request.backend, options_for(request, pass));
      spawns = !is_initialized();
      prints = spawns || is_main_process();
      parallel.run([&](int /*local_rank*/) { run_rows(rows, pass, request.device, *board); });
      finalize();  // In a joined job, the scope's own end would only print an error.
      // The later rows build on the operations, and would only bury the cause.
      if (!failed_rows(rows, *board).empty()) break;
    }
    if (failed_rows(rows, *board).empty()) run_fault_rows(request, rows, spawns, *board);
  } catch (const std::exception&) {
    if (board->title.get().empty()) throw;
    error = detail::text_of(std::current_exception());
    if (blame_open_row(*board, error)) error.clear();
    if (!prints) throw;
  }
  if (prints) print_table(rows, *board, error);
  return error.empty() && failed_rows(rows, *board).empty() ? 0 : 1;
}

}  // namespace

Command check_command() {
  auto request = std::make_shared<CheckRequest>();
  return {"check",
          "Run the conformance suite on a backend",
          {{"backend", &request->backend, "A backend's name, or the path of a plugin", true},
           {"-n,-np,--nproc-per-node", &request->nproc,
            "Spawn so many ranks, instead of joining the launcher's job"},
           {"--fallbacks", &request->fallbacks, "Let core derive all that it can"},
           {"--device", &request->device, "Put the buffers on each rank's device, such as a GPU"},
           {"--huge", &request->huge, "Also try counts above 2^31, with 2 GiB per rank"},
           {"--only", &request->only, "Run only these rows of the table"},
           {"--timeout", &request->timeout, "The time that one call may take (default: 30s)"}},
          [request] { return run_check(*request); }};
}

}  // namespace cohort::cli
