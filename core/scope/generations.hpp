// Leads one process of an elastic job through its generations. A `membership::Agent` decides who is
// in each. For each of them this class joins an ordinary job, with a new control plane and a new
// instance of the backend, and it fails that job when the generation ends.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "group/group.hpp"
#include "launch/launch.hpp"
#include "membership/agent.hpp"
#include "scope/application.hpp"
#include "scope/generation_news.hpp"

namespace cohort::detail {

/// Only one thread of the application may use it at a time.
class Generations {
 public:
  /// Makes a world the current one.
  using Publish = std::function<void(const std::shared_ptr<Group>& world)>;

  /// Throws `Error` if the backend cannot regroup.
  Generations(std::string backend, Settings settings, Launch launch, Publish publish);
  Generations(const Generations&) = delete;
  Generations& operator=(const Generations&) = delete;
  ~Generations();

  /// Collective. Joins the first generation. If the job runs already, it publishes a world that
  /// refuses every call, and this process joins in `agree`.
  void start();

  /// Describes what this process tracks, which a newcomer must share with its job.
  void offer(const std::string& state);

  /// Collective. Calls `attempt` in one generation after another, until it has returned on all
  /// ranks of one. Throws what `attempt` throws, unless that follows from a loss, and throws if
  /// this process's part of the job ends.
  void agree(const std::function<void()>& attempt);

  /// For `attempt`: throws `TooFewRanksError` if that is so. The world stays usable.
  void require_enough_ranks();
  /// Whether that has been thrown, so that all ranks are ending by themselves.
  [[nodiscard]] bool is_short() const { return is_short_; }
  [[nodiscard]] bool is_agreeing() const { return is_agreeing_; }
  [[nodiscard]] bool has_agreed() const { return agreements_ != 0; }

  /// For `attempt`, after each commit. If ranks join or leave at this one, it ends the generation
  /// and throws as a call would.
  void count_commit() {
    if (agent_->count_commit()) [[unlikely]]
      stop_if_last_commit();
  }

  /// The result has SIGTERM make this process leave at a commit, unless the application handles or
  /// ignores that signal.
  [[nodiscard]] Registration leave_on_sigterm();

  /// Throws unless it is certain that the job has not gone on without this process. It may wait to
  /// hear from the other ranks. Any thread may call it.
  void confirm_membership();

  /// Ends the job for a cause of this rank's.
  void fail(const Failure& failure);

  /// Waits until all ranks have come this far, in whichever generation, and closes the world.
  void close() noexcept;
  /// Ends this process's part at once, for a process that is about to exit.
  void disconnect() noexcept;
  /// After `close`: throws why the job has ended, unless it has ended well or that has been thrown.
  void raise_if_untold();

  void abandon_in_child() noexcept;

  /// Of the current world.
  [[nodiscard]] std::uint64_t number() const { return number_; }
  /// Whether this process has come to a running job, and has completed no agreement with it yet.
  [[nodiscard]] bool is_newcomer() const { return is_newcomer_ && agreements_ == 0; }

 private:
  using Generation = membership::Generation;
  using Member = membership::Member;

  void apply(Doorway& doorway, Deadline deadline);
  void await_answer(Doorway& doorway);
  void catch_up();
  std::shared_ptr<const Generation> await_generation();
  void refuse_endless_regrouping(const Generation& next);
  void enter(const std::shared_ptr<const Generation>& next);
  void retire_world(const Failure& cause);
  [[nodiscard]] std::shared_ptr<Group> join(const Generation& next);
  void recover_from_failed_start(const Generation& next);
  void publish(std::shared_ptr<Group> world);
  void stop_if_last_commit();
  void regroup(std::uint64_t number, const membership::Reason& reason);
  [[nodiscard]] bool is_consequence_of_loss() const;
  [[noreturn]] void raise(const membership::Ending& ending);
  void set_standing(LinkElastic::Standing standing);
  void observe(const Member& member);

  const std::string backend_;
  const Settings settings_;
  const Launch launch_;
  const Publish publish_;
  std::string terms_;
  Fd server_listener_;
  std::string door_host_;

  std::shared_ptr<Group> world_;
  std::shared_ptr<const Generation> entered_;  ///< That of `world_`, if it has one.
  std::atomic<std::uint64_t> number_ = 0;
  std::optional<int> device_rank_;  ///< It stays the same in all generations.
  std::uint64_t agreements_ = 0;
  std::atomic<bool> is_agreeing_ = false;
  bool has_retried_ = false;  ///< A regrouping lost no rank, and no commit has followed.
  bool is_newcomer_ = false;
  bool is_short_ = false;
  bool is_ending_told_ = false;

  // The agent's lock guards these.
  GenerationNews news_;
  std::shared_ptr<Job> job_;  ///< The one to fail when the generation `job_number_` ends.
  std::uint64_t job_number_ = 0;
  bool is_job_starting_ = false;
  bool is_job_interrupted_ = false;

  std::unique_ptr<membership::Agent> agent_;
};

}  // namespace cohort::detail
