#include "cohort/detail/per_thread.hpp"

#include <thread>

#include "support/ranks.hpp"

namespace cohort::test {
namespace {

struct Tracked {
  Tracked() { ++made; }
  ~Tracked() { ++destroyed; }
  static inline int made = 0;
  static inline int destroyed = 0;
};

TEST(PerThread, IsMadeAnewForADestructorThatRunsAfterItsOwn) {
  static Tracked* late = nullptr;  // It keeps the second object from counting as a leak.
  struct LateUser {
    ~LateUser() { late = &detail::per_thread<Tracked>(); }
  };
  std::thread([] {
    thread_local const LateUser user;
    EXPECT_EQ(&detail::per_thread<Tracked>(), &detail::per_thread<Tracked>());
  }).join();
  EXPECT_NE(late, nullptr);
  EXPECT_EQ(Tracked::made, 2);
  EXPECT_EQ(Tracked::destroyed, 1);
}

}  // namespace
}  // namespace cohort::test
