// One rank's state for one scope: its place, its control plane, and how the job ends.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "control/client.hpp"
#include "control/server.hpp"
#include "health/watchdog.hpp"
#include "plugin/loader.hpp"
#include "settings/settings.hpp"

namespace cohort::detail {

class Tracer;

class Job {
 public:
  explicit Job(Settings chosen) : settings(std::move(chosen)) {}
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job();

  // Set while the rank joins, and constant from then on.

  const Settings settings;
  int rank = 0;
  std::vector<int> nodes{0};  ///< The node of each world rank.
  /// As the launcher numbers this node's ranks, which is what GPUs are assigned by.
  int local_rank = 0;
  bool crowded = false;
  std::string address = "127.0.0.1";
  std::string launcher = "none";
  Backend backend;
  std::map<std::string, std::string> backend_settings;

  std::shared_ptr<Tracer> tracer;  ///< Null unless a trace or a summary is wanted.

  Activity activity;

  /// What `device()` reports.
  std::atomic<Device> device{};

  /// Takes an admitted connection, and on rank 0 the server. The world outside any scope has
  /// neither.
  void attach(Fd connection, std::unique_ptr<Server> server);

  /// Throws the job's failure, if there is one.
  void check() const {
    if (client_ == nullptr) return check_environment();
    if (const Failure* failure = client_->failure()) raise(*failure);
  }

  [[nodiscard]] bool has_failed() const {
    return client_ != nullptr && client_->failure() != nullptr;
  }

  /// Fails the job, and throws its first cause, which may be another.
  [[noreturn]] void fail(const Failure& failure);

  /// The same for the call in progress on `recorder`, with the server working out the cause.
  [[noreturn]] void fail(const Recorder& recorder, Inquiry::Reason reason, const std::string& text);

  /// The same without waiting for the cause, or throwing it.
  void inquire(const Recorder& recorder, Inquiry::Reason reason, const std::string& text);

  /// Fails the job without throwing. For ranks that are on their way out.
  void report(const Failure& failure);

  /// For a destructor that an exception runs, and that counts as `Activity::Waiting`: returns once
  /// `done()` or the job has failed. The application may yet catch that exception, so slow ranks
  /// are waited for. But if the ranks are deadlocked, they must be waiting for a call that it has
  /// skipped, and the server blames this rank.
  void wait_while_unwinding(const std::function<bool()>& done);

  /// Whether that happened, so that the cause still lacks the exception's text.
  [[nodiscard]] bool failed_while_unwinding() const { return failed_while_unwinding_; }

  /// Keeps the first error of a backend's `finalize`. That is no failure for the other ranks.
  void note_unclean_end(const std::string& message);

  /// Throws the job's failure if no call has yet, or else that error.
  void raise_if_unseen() const;

  /// While it lives, what this thread throws is dropped or stored, so the application has not seen
  /// it. That is always so on cohort's own threads.
  class Unseen {
   public:
    Unseen() noexcept { ++depth_; }
    Unseen(const Unseen&) = delete;
    Unseen& operator=(const Unseen&) = delete;
    ~Unseen() { --depth_; }

   private:
    friend Job;
    static inline thread_local int depth_ = 0;
  };

  /// Runs `action`, which may throw a stored failure on to the application.
  template <class Action>
  decltype(auto) hand_over(const Action& action) const {
    try {
      return action();
    } catch (...) {
      if (has_failed()) mark_seen();
      throw;
    }
  }

  /// The application is getting the job's failure, unless an `Unseen` says otherwise.
  void mark_seen() const noexcept;

  /// Throws `Error` outside a scope.
  [[nodiscard]] Client& control() const;

  /// See `Watchdog`.
  [[nodiscard]] Watchdog::Ticket watch(const Recorder& recorder);
  [[nodiscard]] Watchdog::Ticket on_failure(std::function<void()> abort);
  [[nodiscard]] bool has_call_in_progress() const;

  /// Waits for the key. Throws once the job has failed.
  std::string store_get(const std::string& key) const;

  /// A collective through the store, for `size` members that give the same `name`. Member 0 folds
  /// the others' values into its own, and all get the result. Once one member has returned all
  /// will, even if that member fails the job at once. So start-up ends with such a call.
  std::string store_fold(const std::string& name, int member, int size, std::string value,
                         const std::function<void(std::string&, const std::string&)>& fold) const;

  /// Tells the server that this rank is done with a group. With `together`, `resource` is dropped
  /// only once all members are.
  void close_group(Close close, std::shared_ptr<void> resource, bool together);

  /// Leaves the world, and waits for the others to, at most for the timeout.
  void leave(Close close);

  /// Drops the resources that `close_group` still holds.
  void drop_lingering();

  /// Ends the control plane.
  void detach();

  /// See `Client::close_in_child`.
  void close_in_child() noexcept;

 private:
  [[noreturn]] void raise(const Failure& failure) const;
  static void check_environment();
  [[nodiscard]] std::uint64_t ask_store(const std::string& key) const;
  [[nodiscard]] std::string await_store(std::uint64_t request) const;

  std::unique_ptr<Server> server_;
  std::unique_ptr<Client> client_;
  std::unique_ptr<Watchdog> watchdog_;
  mutable std::atomic<bool> seen_ = false;
  std::atomic<bool> failed_while_unwinding_ = false;
  mutable std::mutex unclean_mutex_;
  mutable std::string unclean_end_;
  std::mutex lingering_mutex_;
  std::map<std::uint64_t, std::shared_ptr<void>> lingering_;  ///< By the request of their `Close`.
};

}  // namespace cohort::detail
