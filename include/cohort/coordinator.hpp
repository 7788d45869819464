// Named operations that the ranks may submit in any order, as in Horovod.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "cohort/world.hpp"

namespace cohort {
namespace detail {
class Scheduler;
}

/// What `Op::avg` divides by while some ranks are in `Coordinator::join`: the number of all ranks,
/// or of those that are not in it.
enum class AverageOver : std::uint8_t { all_ranks, active_ranks };

/// How a `Coordinator` fuses and averages. Every rank passes the same options.
struct CoordinatorOptions {
  /// The most bytes that are fused into one call; 0 fuses nothing. If unset: 128 MiB, or on
  /// `horovod` the variable HOROVOD_FUSION_THRESHOLD.
  std::optional<std::size_t> fusion_bytes{};
  AverageOver average_over = AverageOver::all_ranks;
};

/// Matches operations by name. Each runs once all ranks have submitted it, in whatever order and
/// from whatever thread. They run in a private group, so they are not ordered with other calls on
/// the communicator that the coordinator was made from.
///
/// Submitting does not wait for other ranks. Buffers are borrowed until the `Work` is done.
/// Submitting throws `Error` for bad arguments or a name that is still in flight on this rank.
/// `Work::wait` throws `MismatchError`, `PeerError` or `TimeoutError`, naming the tensor and the
/// ranks. The end of the scope waits for the pending operations, and fails if they cannot finish.
class COHORT_API Coordinator {
 public:
  /// Collective. Throws `MismatchError` if the ranks differ in an option.
  explicit Coordinator(const Communicator& comm = world(), const CoordinatorOptions& options = {},
                       const CallOptions& call = {});

  /// A coordinator that has been moved from throws `Error` on use.
  Coordinator(Coordinator&&) noexcept = default;
  Coordinator& operator=(Coordinator&& other) noexcept;

  /// Waits for this rank's operations. Not collective. Their `Work` handles stay valid.
  ~Coordinator();

  /// Reduces `data` in place.
  Work all_reduce(std::string_view name, Buffer data, Reduction op = Op::sum,
                  const CallOptions& options = {});

  /// Replaces `data` by the root's.
  Work broadcast(std::string_view name, Buffer data, int root = 0, const CallOptions& options = {});

  /// Fills `out` with every rank's `in`, in rank order.
  Work all_gather(std::string_view name, AsyncInput in, Buffer out,
                  const CallOptions& options = {});

  /// The same where the ranks' counts differ. `out` is resized, and must not hold `in`.
  template <Element T>
  Work all_gather_v(std::string_view name, AsyncInput in, std::vector<T>& out,
                    const CallOptions& options = {}) {
    const auto resize = [&out](std::size_t count) {
      out.resize(count);
      return Buffer(out);
    };
    return gather_resized(name, in, out, resize, options);
  }

  /// Collective. Call it when this rank has run out of data. It blocks until all ranks have joined,
  /// and returns the last rank to do so; the coordinator can then be used again.
  ///
  /// Meanwhile this rank adds nothing to the others' `all_reduce` and `all_gather_v`, and ignores
  /// their `broadcast`. An `all_gather`, or a `broadcast` with this rank as its root, is a
  /// `MismatchError`.
  int join(const CallOptions& options = {});

 private:
  [[nodiscard]] detail::Scheduler& scheduler() const;
  Work gather_resized(std::string_view name, ConstBuffer in, ConstBuffer out,
                      std::function<Buffer(std::size_t)> resize, const CallOptions& options);

  std::shared_ptr<detail::Scheduler> scheduler_;
};

}  // namespace cohort
