// The state behind a Communicator: it orders the calls, records them, and turns whatever goes wrong
// in one into the job's failure.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "device/device_calls.hpp"
#include "group/lane.hpp"
#include "health/job.hpp"
#include "host/engine.hpp"
#include "plugin/transport.hpp"

namespace cohort::detail {

class Group : public std::enable_shared_from_this<Group> {
 public:
  /// The transport has been settled. `world` is null for the world itself.
  Group(std::shared_ptr<Job> job, std::unique_ptr<Transport> transport,
        std::shared_ptr<Group> world);
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  ~Group();

  /// Validates and runs a collective, a send or a recv.
  void call(Request&& request);
  Work call_async(Request&& request);
  /// With `blocking`, the result may be empty because the call has had its effect.
  Work send_recv_async(Request send, Request recv, bool blocking = false);

  /// The group of the listed ranks of this one, or null on the other ranks. `request` is the call
  /// that announces it; `choose` then gives the list, from within that call.
  std::shared_ptr<Group> make_group(Request request,
                                    const std::function<std::vector<int>()>& choose);

  std::shared_ptr<void> allocate(std::size_t bytes, const CallOptions& options);

  /// Every rank's bytes, in rank order. `type` is a `Request::value_type`.
  std::vector<std::string> all_gather_bytes(const std::string& bytes, std::string_view type,
                                            Purpose purpose, const CallOptions& options);

  /// Replaces `bytes` by the root's.
  void broadcast_bytes(std::string& bytes, std::string_view type, int root,
                       const CallOptions& options);

  /// Finishes the queued calls, and ends this rank's part. For the world that also closes every
  /// group, and leaves the job.
  void close() noexcept;

  /// Has `close` begin with `action`, which may still make calls, and must not throw. It is for
  /// work that is pending outside the group's queues. Set it before another thread can close.
  void before_close(std::function<void()> action) { before_close_ = std::move(action); }

  /// In a forked child: makes every later call throw, and `close` do nothing.
  void disown() noexcept;

  /// For the world: itself, and the job's groups that this rank still holds.
  [[nodiscard]] std::vector<std::shared_ptr<Group>> with_its_groups();

  /// Whether every collective that this rank has made here has finished.
  [[nodiscard]] bool is_at_rest() const noexcept { return collectives_.lane.is_empty(); }

  [[nodiscard]] bool is_closed() const noexcept { return closed_.load(std::memory_order_relaxed); }
  [[nodiscard]] const Topology& topology() const { return topology_; }
  [[nodiscard]] const Engine& engine() const { return *engine_; }
  [[nodiscard]] Job& job() const { return *job_; }
  /// See `Transport::funnel`. It lives as long as this group.
  [[nodiscard]] Funnel* funnel() const { return funnel_.get(); }
  [[nodiscard]] GroupName& name() const { return *name_; }
  [[nodiscard]] Recorder& recorder() { return collectives_.recorder; }

 private:
  // A queue with its own numbering: the collectives, or one direction with one peer.
  struct Channel {
    Channel(Group& group, Wait::Kind kind, int peer);

    Recorder recorder;
    Watchdog::Ticket ticket;
    Lane lane;
  };

  Channel& prepare(Request& request);
  void require_thread_that_may_wait(const Request& request) const;
  Channel& channel_for(const Request& request);
  void perform(Channel& channel, Request& request);
  void perform_traced(Channel& channel, Request& request);
  void run_within_call(Request& request);
  Close finish_calls() noexcept;

  std::shared_ptr<Job> job_;
  std::shared_ptr<Group> world_;
  Topology topology_;
  std::shared_ptr<GroupName> name_ = std::make_shared<GroupName>();
  std::shared_ptr<Transport> transport_;
  std::shared_ptr<Funnel> funnel_;
  std::unique_ptr<Engine> engine_;
  DeviceCalls devices_;
  Channel collectives_;
  std::mutex mutex_;
  std::map<std::pair<int, Operation>, std::unique_ptr<Channel>> peers_;
  std::vector<std::weak_ptr<Group>> groups_;  ///< Of the whole job; kept by the world.
  std::function<void()> before_close_;
  std::atomic<bool> closed_ = false;
  /// Itself, in a forked child: its threads are gone there, so it must never be destroyed.
  std::shared_ptr<Group> disowned_;
};

}  // namespace cohort::detail
