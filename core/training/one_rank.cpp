// The helpers that single out one rank: running first and saving.
#include <fmt/format.h>

#include "cohort/detail/replicas.hpp"
#include "cohort/helpers.hpp"
#include "group/access.hpp"
#include "os/deadline.hpp"
#include "os/output_file.hpp"
#include "os/text.hpp"
#include "scope/scope.hpp"

namespace cohort {
namespace {

namespace fs = std::filesystem;

// An elastic job may have dropped a rank while it was writing, and saved a newer file since.
void confirm_membership() {
  const std::shared_ptr<detail::Scope> scope = detail::current_scope();
  if (scope != nullptr && scope->generations() != nullptr)
    scope->generations()->confirm_membership();
}

}  // namespace

bool detail::is_chosen(OneRank who, const Communicator& comm) {
  Access::group(comm).job().require_real_world();
  const int count = who.per_node ? comm.get_nproc_per_node() : comm.get_world_size();
  if (who.rank < 0 || who.rank >= count) {
    throw Error(fmt::format("there is no {}rank {} to single out among {} ranks",
                            who.per_node ? "local " : "", who.rank, count));
  }
  return who.rank == (who.per_node ? comm.get_local_rank() : comm.get_rank());
}

void detail::run_first(const std::function<void()>& body, OneRank who, const Communicator& comm,
                       const CallOptions& options) {
  const bool first = is_chosen(who, comm);
  const int self = comm.to_world_rank(comm.get_rank());
  // This also waits for all ranks to arrive, and is the only wait here that has a timeout.
  require_agreement(comm, "one_rank_first",
                    {fmt::format("{}rank {} first", who.per_node ? "local " : "", who.rank)},
                    options);
  CallOptions without_timeout = options;
  without_timeout.timeout = forever;
  for (const bool turn : {first, !first}) {
    try {
      if (turn) body();
    } catch (...) {
      const std::string message = fmt::format("rank {} threw in one_rank_first: {}", self,
                                              text_of(std::current_exception()));
      Access::group(comm).job().watchdog.report({Failure::Kind::peer, self, message});
      throw;
    }
    comm.barrier(without_timeout);
  }
}

void save_on_master(const fs::path& path, const std::function<void(std::ostream&)>& write,
                    const Communicator& comm, const CallOptions& options) {
  const int master = comm.to_world_rank(0);
  std::string failure;
  if (comm.is_main_process()) {
    try {
      detail::replace_file(path, write, confirm_membership);
    } catch (...) {
      failure = fmt::format("rank {} could not save {}: {}", master, detail::quote(path.native()),
                            detail::text_of(std::current_exception()));
    }
  }
  failure = comm.broadcast_value(failure, 0, options);
  if (!failure.empty()) throw Error(failure, master);
}

void save_on_master(const fs::path& path, std::string_view bytes, const Communicator& comm,
                    const CallOptions& options) {
  save_on_master(path, [&](std::ostream& out) { out << bytes; }, comm, options);
}

}  // namespace cohort
