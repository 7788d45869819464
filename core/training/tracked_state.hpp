// The state that an `Elastic` tracks, and how the ranks of a generation come to agree on it.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "cohort/communicator.hpp"
#include "cohort/detail/tracked.hpp"
#include "training/backup.hpp"

namespace cohort::detail {

class TrackedState {
 public:
  explicit TrackedState(std::uint64_t first_step) : step_(first_step) {}

  /// Throws `Error` if the name is taken.
  void add(const std::string& name, std::unique_ptr<Tracked> part);

  /// One line that is the same in two processes only if they track the same things.
  [[nodiscard]] std::string summary() const;

  /// The application has made the state, or may have changed it, so the ranks may differ. Unless
  /// `can_donate`, this rank's is of no use to others. Unless `can_regroup`, a failure is final.
  void take_as_initial(bool can_donate, bool can_regroup);

  /// Collective. Gives all ranks the state of the first of those that have committed most. If that
  /// fails midway, `restore` brings back what this rank had.
  void synchronize(const Communicator& world, const CallOptions& options);

  /// After a failure: goes back to the last commit, if that is possible. Not collective.
  void restore();

  /// Calls `apply`, and counts a step. If that throws, this rank has no state.
  void commit(const std::function<void()>& apply);

  [[nodiscard]] std::uint64_t step() const noexcept { return step_; }

 private:
  enum class Quality : std::uint64_t { none, initial, agreed };

  struct Part {
    std::string name;
    std::unique_ptr<Tracked> tracked;
  };

  [[nodiscard]] std::vector<std::string> descriptions() const;
  [[nodiscard]] std::vector<Buffer> buffers() const;
  void transfer(const Communicator& comm, int donor, std::uint64_t step,
                const CallOptions& options);
  void keep();

  std::vector<Part> parts_;
  std::atomic<std::uint64_t> step_;
  Quality quality_ = Quality::none;
  bool can_regroup_ = false;
  bool is_kept_ = false;          ///< Whether the parts have something to roll back to.
  std::optional<Backup> backup_;  ///< While the buffers are being overwritten.
};

}  // namespace cohort::detail
