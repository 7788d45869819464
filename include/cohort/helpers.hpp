// Helpers for training programs: running code on one rank, saving a file, printing, averaging a
// metric, and keeping the ranks' models equal.
#pragma once

#include <filesystem>
#include <functional>
#include <iosfwd>
#include <optional>
#include <string_view>
#include <type_traits>
#include <vector>

#include "cohort/world.hpp"

namespace cohort {

/// The rank that `one_rank_only` and `one_rank_first` choose.
struct OneRank {
  int rank = 0;
  bool per_node = false;  ///< `rank` is a local rank, so one rank is chosen on each node.
};

namespace detail {
COHORT_API bool is_chosen(OneRank who, const Communicator& comm);
COHORT_API void run_first(const std::function<void()>& body, OneRank who, const Communicator& comm,
                          const CallOptions& options);
}  // namespace detail

/// Calls `fn()` on one rank. Not collective. Returns its result as an optional that is empty on the
/// other ranks, or nothing if `fn` returns void. Throws `Error` if there is no such rank.
template <std::invocable Fn>
auto one_rank_only(Fn&& fn, OneRank who = {}, const Communicator& comm = world()) {
  using Result = std::remove_cvref_t<std::invoke_result_t<Fn&>>;
  if constexpr (std::is_void_v<Result>) {
    if (detail::is_chosen(who, comm)) fn();
  } else {
    return detail::is_chosen(who, comm) ? std::optional<Result>(fn()) : std::nullopt;
  }
}

/// Collective. Calls `fn()` on one rank, then on the others, and returns each rank's own result
/// once all are done. The timeout covers the ranks' arrival, but not the time that `fn` takes. An
/// exception from `fn` passes through and fails the job: the other ranks throw `PeerError` at once.
template <std::invocable Fn>
auto one_rank_first(Fn&& fn, OneRank who = {}, const Communicator& comm = world(),
                    const CallOptions& options = {}) {
  using Result = std::remove_cvref_t<std::invoke_result_t<Fn&>>;
  if constexpr (std::is_void_v<Result>) {
    detail::run_first([&] { fn(); }, who, comm, options);
  } else {
    std::optional<Result> result;
    detail::run_first([&] { result.emplace(fn()); }, who, comm, options);
    return Result(std::move(*result));
  }
}

/// Collective. Rank 0 calls `write`, flushes the result to disk and renames it to `path`, so that
/// `path` holds the old contents or the new ones whenever the job is killed. All ranks return once
/// the file is in place. If anything fails, all of them throw `Error`, and the scope stays usable.
/// Missing folders are made, and a symbolic link is followed even if its target is not there yet.
COHORT_API void save_on_master(const std::filesystem::path& path,
                               const std::function<void(std::ostream&)>& write,
                               const Communicator& comm = world(), const CallOptions& options = {});

/// Collective. The same for contents that are in memory already. Only rank 0's `bytes` are read.
COHORT_API void save_on_master(const std::filesystem::path& path, std::string_view bytes,
                               const Communicator& comm = world(), const CallOptions& options = {});

/// While it lives, standard output is discarded on every rank but rank 0, whatever library writes
/// it. Standard error is left alone. Not collective. Throws `Error` if no descriptor is free.
class COHORT_API SilenceOtherRanks {
 public:
  /// Rank 0 of `comm` keeps its output; in an elastic job's world, whichever process that is in
  /// each generation. These objects may nest.
  explicit SilenceOtherRanks(const Communicator& comm = world());
  SilenceOtherRanks(const SilenceOtherRanks&) = delete;
  SilenceOtherRanks& operator=(const SilenceOtherRanks&) = delete;

  /// Destroying the outermost object restores the output.
  ~SilenceOtherRanks();

 private:
  bool silenced_;
};

/// Not collective. Writes `line` and a newline to standard output in a single write, even on a rank
/// that `SilenceOtherRanks` has silenced.
COHORT_API void force_print(std::string_view line);

/// A metric's mean over the samples of all ranks, however unevenly the ranks share them. Sums are
/// compensated, so a long run loses no precision.
class COHORT_API WeightedMean {
 public:
  /// Counts `value`, such as a batch's mean loss, `weight` times. With a weight of 0 the value is
  /// ignored, even NaN. Not collective. Throws `Error` for a negative or non-finite weight.
  void add(double value, double weight = 1);

  /// Collective. The mean of all that the ranks have added; the same bits on all of them. Throws
  /// `Error` on every rank if the total weight is 0.
  [[nodiscard]] double compute(const Communicator& comm = world(),
                               const CallOptions& options = {}) const;

 private:
  // A compensated sum: `low` holds the rounding error of `high`.
  struct Sum {
    double high = 0;
    double low = 0;
    void add(double term);
  };

  Sum values_;
  Sum weights_;
};

/// Collective. Overwrites each buffer with the root's: parameters, optimiser state and the like.
/// Types may differ from buffer to buffer, and small buffers share a call. Throws
/// `MismatchError`, before anything is written, if the ranks' lists differ in a count or a type.
COHORT_API void broadcast_parameters(const std::vector<Buffer>& buffers, int root = 0,
                                     const Communicator& comm = world(),
                                     const CallOptions& options = {});

/// Collective. Checks that the ranks hold the same bits in these host buffers, by exchanging 16
/// bytes of hash. If not, all of them throw an `Error` that names the first buffer that differs and
/// the ranks that are in the minority, and the scope stays usable.
COHORT_API void check_replicas(const std::vector<ConstBuffer>& buffers,
                               const Communicator& comm = world(), const CallOptions& options = {});

}  // namespace cohort
