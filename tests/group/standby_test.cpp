// When a background thread is woken for async calls, and that it finds them when it is not.
#include <atomic>
#include <thread>

#include "group/standby.hpp"
#include "support/command.hpp"
#include "support/ranks.hpp"

namespace cohort::test {
namespace {

using detail::Standby;

// A background thread that counts how often it is sent to look for work, and takes what it finds.
class Standbys : public testing::Test {
 protected:
  ~Standbys() override {
    const Standby::Lock lock(mutex_);
    has_ended_ = true;
    standby_.wake();
  }

  // Returns whether the thread was left asleep.
  bool offer(std::size_t site) {
    Standby::Lock lock(mutex_);
    has_work_ = true;
    return standby_.offer(lock, site);
  }

  void claim() {
    const Standby::Lock lock(mutex_);
    has_work_ = false;
    standby_.claim();
  }

  [[nodiscard]] bool is_taken() const { return !has_work_; }
  [[nodiscard]] int looks() const { return looks_; }

  detail::Activity activity;

 private:
  std::mutex mutex_;
  Standby standby_{activity};
  bool has_ended_ = false;
  std::atomic<bool> has_work_ = false;
  std::atomic<int> looks_ = 0;
  std::jthread thread_{[this] {
    Standby::Lock lock(mutex_);
    while (!has_ended_) {
      standby_.sleep(lock, [this] { return has_work_.load(); });
      ++looks_;
      has_work_ = false;
    }
  }};
};

// Under a sanitizer, nothing follows at once.
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
TEST_F(Standbys, LeaveTheThreadAsleepForWorkThatIsClaimedAtOnce) {
  constexpr int offers = 1000;
  for (int i = 0; i < offers; ++i) {
    offer(2);
    claim();
    // A woken thread gets to run here.
    std::this_thread::sleep_for(std::chrono::microseconds(20));
  }
  EXPECT_LT(looks(), offers / 4);
}
#endif

TEST_F(Standbys, AlwaysWakeTheThreadIfAnotherWaitComesFirst) {
  for (int i = 0; i < 200; ++i) {
    ASSERT_FALSE(offer(2));
    activity.count_wait();
    claim();
  }
}

TEST_F(Standbys, FindWorkThatIsLeftAloneAgainstExpectation) {
  for (const auto pause : {0, 30}) {
    for (int i = 0; i < 100; ++i) {
      offer(2);
      claim();
    }
    // After the longer pause, the thread has stopped looking by itself.
    std::this_thread::sleep_for(std::chrono::milliseconds(pause));
    offer(2);
    EXPECT_TRUE(comes_true([this] { return is_taken(); }, std::chrono::seconds(30)));
    claim();
  }
}

}  // namespace
}  // namespace cohort::test
