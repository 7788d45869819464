// A queue of calls and the completion hook, with a function in the place of a backend.
#include <atomic>
#include <future>
#include <thread>

#include "group/call_queue.hpp"
#include "support/ranks.hpp"

namespace cohort::test {
namespace {

using detail::CallQueue;
using detail::PendingCall;
using detail::Request;
using testing::ElementsAre;

// A request's root is its number here. A call fails if that is negative, and call 1 lasts until
// `finish_first_call`.
class Queue : public testing::Test {
 protected:
  ~Queue() override { finish_first_call(); }

  CallQueue make_queue() {
    return {{}, name_, watchdog_, nullptr, [this](CallQueue&, Request& request, auto*) {
              if (request.root == 1) may_finish_.wait(false);
              note("call " + std::to_string(request.root));
              if (request.root < 0) throw Error("no good");
            }};
  }

  static PendingCall::Ptr push(CallQueue& queue, int number) {
    return queue.push({.operation = Operation::barrier, .options = {}, .root = number}, {}, {});
  }

  void finish_first_call() {
    may_finish_ = true;
    may_finish_.notify_all();
  }

  void note(const std::string& event) {
    const std::lock_guard lock(mutex_);
    events_.push_back(event);
  }

  PendingCall::Hook hook(const std::string& name) {
    return [this, name](const std::exception_ptr& error) { note(error ? name + " failed" : name); };
  }

  std::vector<std::string> events() {
    const std::lock_guard lock(mutex_);
    return events_;
  }

  // Whether some thread is waiting in cohort, as for its turn.
  bool has_waiting_thread() { return !watchdog_.activity.waiting_threads().empty(); }

 private:
  detail::Settings settings_;
  detail::FailureLatch failure_;
  detail::Client client_{failure_};
  detail::Watchdog watchdog_{client_, settings_};
  detail::GroupName name_;
  std::atomic<bool> may_finish_ = false;
  std::mutex mutex_;
  std::vector<std::string> events_;
};

TEST_F(Queue, GivesABlockingCallItsTurnBetweenAsyncOnes) {
  CallQueue queue = make_queue();
  const PendingCall::Ptr first = push(queue, 1);
  std::thread blocking([&] {
    const CallQueue::Turn turn(queue);
    note("turn");
  });
  while (!has_waiting_thread()) std::this_thread::yield();
  const PendingCall::Ptr last = push(queue, 2);
  finish_first_call();
  last->wait();
  blocking.join();
  EXPECT_THAT(events(), ElementsAre("call 1", "turn", "call 2"));
}

TEST_F(Queue, RunsEveryHookAfterTheCallAndBeforeTheWaitReturns) {
  CallQueue queue = make_queue();
  const PendingCall::Ptr call = push(queue, 1);
  call->on_finish(hook("hook"));
  call->on_finish(hook("hook"));
  EXPECT_THAT(events(), ElementsAre());
  finish_first_call();
  call->wait();
  EXPECT_THAT(events(), ElementsAre("call 1", "hook", "hook"));
}

TEST_F(Queue, RunsAHookThoughNobodyWaits) {
  CallQueue queue = make_queue();
  std::promise<void> has_run;
  const PendingCall::Ptr call = push(queue, 1);
  call->on_finish([&](const std::exception_ptr& /*error*/) { has_run.set_value(); });
  finish_first_call();
  EXPECT_EQ(has_run.get_future().wait_for(std::chrono::minutes(1)), std::future_status::ready);
}

TEST_F(Queue, RunsALateHookAtOnceWithTheError) {
  CallQueue queue = make_queue();
  const PendingCall::Ptr call = push(queue, -1);
  EXPECT_EQ(error_of([&] { call->wait(); }), "cohort: no good");
  call->on_finish(hook("hook"));
  EXPECT_THAT(events(), ElementsAre("call -1", "hook failed"));
}

TEST_F(Queue, RunsTheHookOfAPairAfterBothHalves) {
  CallQueue sends = make_queue();
  CallQueue receives = make_queue();
  const PendingCall::Ptr both = push(receives, -1);
  both->include(push(sends, 1));
  both->on_finish(hook("hook"));
  while (!receives.is_empty()) std::this_thread::yield();
  EXPECT_THAT(events(), ElementsAre("call -1"));
  finish_first_call();
  EXPECT_EQ(error_of([&] { both->wait(); }), "cohort: no good");
  EXPECT_THAT(events(), ElementsAre("call -1", "call 1", "hook failed"));
}

TEST_F(Queue, RunsEachHookOnceHoweverItRacesWithTheCall) {
  constexpr int calls = 20'000;
  CallQueue queue = make_queue();
  std::atomic<int> hooks_run = 0;
  for (int i = 0; i < calls; ++i) {
    const PendingCall::Ptr call = push(queue, 2);
    if (i % 2 == 0) std::this_thread::yield();
    call->on_finish([&](const std::exception_ptr& /*error*/) { ++hooks_run; });
    call->wait();
    ASSERT_EQ(hooks_run, i + 1);
  }
}

}  // namespace
}  // namespace cohort::test
