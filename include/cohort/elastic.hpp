// Training that goes on in memory when ranks die, leave or join. docs/elastic.md is its manual.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "cohort/codec.hpp"
#include "cohort/detail/tracked.hpp"
#include "cohort/world.hpp"

namespace cohort {

/// The state of a training loop, which all ranks hold alike, and the loop that changes it:
///
///     cohort::Elastic elastic;
///     elastic.track("weights", weights);
///     elastic.run([&] {
///       cohort::GradientSync sync(parameters);  // Whatever depends on the ranks is made here.
///       while (elastic.step() < 1000) {
///         backward(elastic.step(), sync);                  // Changes no tracked state.
///         elastic.commit([&] { update(weights, sync); });  // Communicates nothing.
///       }
///     });
///
/// The setting `min_ranks` makes a job elastic. Without it the same code runs, and a lost rank ends
/// the job. One thread at a time may use this object, except that any may call the two getters.
class COHORT_API Elastic {
 public:
  /// Not collective. `first_step` is for a job that resumes from a checkpoint.
  explicit Elastic(std::uint64_t first_step = 0);
  Elastic(const Elastic&) = delete;
  Elastic& operator=(const Elastic&) = delete;
  ~Elastic();

  /// Makes host or device memory part of the state. It is borrowed, and must stay where it is. Not
  /// collective, but all ranks track the same names, types and counts, in the same order. Throws
  /// `Error` inside `run`, for a name that is taken, and for a buffer that is not valid.
  void track(const std::string& name, Buffer data);

  /// The same for a value of any type with a `Codec`. It is borrowed, and may change its size. It
  /// is encoded only when a rank needs it.
  template <Encodable T>
  void track_value(const std::string& name, T& value) {
    detail::track(*this, name, std::make_unique<detail::TrackedValue<T>>(value));
  }

  /// Collective. Gives all ranks rank 0's state, calls `body`, and returns once that has returned
  /// on all of them. When the job regroups, cohort's calls throw out of `body`, which must let that
  /// pass. The ranks then take the state of one that has committed most, and `body` is called
  /// again.
  ///
  /// Throws `TooFewRanksError` if fewer than `min_ranks` remain; they then hold the last committed
  /// state, and can still make calls to save it. Throws `LeftJob` on a rank that leaves. Any other
  /// exception from `body`, and a `MismatchError`, passes through. `options.stream` orders the
  /// copies of device memory, and must be behind the work that commits have enqueued.
  void run(const std::function<void()>& body, const CallOptions& options = {});

  /// Calls `apply`, the only code that may change the state, and adds 1 to `step()`. `apply` must
  /// not communicate, and must do the same on all ranks. Every rank commits equally often, but no
  /// message is sent. It first waits for the calls that are still on a device.
  ///
  /// It throws without calling `apply` if the job is regrouping. It throws after the step if ranks
  /// join or leave at this one. Throws `Error` outside `run`.
  void commit(const std::function<void()>& apply);

  /// The number of commits in the state, counted from `first_step`.
  [[nodiscard]] std::uint64_t step() const noexcept;
  /// How often the job has regrouped, as `cohort::generation()` gives it.
  [[nodiscard]] std::uint64_t generation() const;

 private:
  class State;
  friend void detail::track(Elastic& elastic, const std::string& name,
                            std::unique_ptr<detail::Tracked> part);

  std::unique_ptr<State> state_;
};

}  // namespace cohort
