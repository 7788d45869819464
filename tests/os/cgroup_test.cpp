// The limits of control groups, read from imitations of /proc and /sys.
#include <gtest/gtest.h>

#include "os/capacity.hpp"
#include "support/command.hpp"

namespace cohort::test {
namespace {

class CgroupFiles : public testing::Test {
 protected:
  void put_v1_limits(const std::string& folder, int cpus, int bytes) const {
    root_.put(folder + "/cpu.cfs_quota_us", std::to_string(cpus * 1000));
    root_.put(folder + "/cpu.cfs_period_us", "1000");
    root_.put(folder + "/memory.limit_in_bytes", std::to_string(bytes));
  }

  [[nodiscard]] double cpus() const { return detail::cpu_quota(root_.path()); }
  [[nodiscard]] std::uint64_t bytes() const {
    return detail::memory_bounds(root_.path())[1].capacity;
  }

  TempDir root_;
};

TEST_F(CgroupFiles, AControllerIsFoundAnywhereInItsList) {
  put_v1_limits("sys/fs/cgroup/cpu/a:b", 3, 1);
  put_v1_limits("sys/fs/cgroup/memory/a:b", 1, 5000);
  for (const std::string list : {"cpu,memory", "memory,cpuacct,cpu", "cpuacct,cpu,memory,pids"}) {
    root_.put("proc/self/cgroup", "4:" + list + ":/a:b");
    EXPECT_EQ(cpus(), 3) << list;
    EXPECT_EQ(bytes(), 5000) << list;
  }
  root_.put("proc/self/cgroup", "4:cpuacct,cpuset:/a:b\n3:name=memory:/a:b\nnonsense");
  EXPECT_EQ(cpus(), 0);
  EXPECT_EQ(bytes(), detail::MemoryBound().capacity);
}

TEST_F(CgroupFiles, AHierarchyIsFoundWhereItIsMounted) {
  root_.put("proc/self/cgroup", "4:cpuacct,cpu:/job/task\n3:memory:/job/task");
  root_.put("proc/self/mountinfo",
            "30 20 0:25 / /cgroup/cpuset rw shared:9 - cgroup cgroup rw,cpuset\n"
            "31 20 0:26 / /cgroup/cpu,cpuacct rw shared:10 - cgroup cgroup rw,cpuacct,cpu\n"
            "32 20 0:27 / /cgroup/the\\040memory rw - cgroup cgroup rw,memory");
  put_v1_limits("cgroup/cpuset/job", 1, 1);
  put_v1_limits("cgroup/cpu,cpuacct/job", 2, 1);
  put_v1_limits("cgroup/cpu,cpuacct/job/task", 4, 1);
  put_v1_limits("cgroup/the memory/job/task", 1, 7000);
  EXPECT_EQ(cpus(), 2);
  EXPECT_EQ(bytes(), 7000);
}

TEST_F(CgroupFiles, AContainerSeesTheGroupsBelowItsOwnPart) {
  root_.put("proc/self/cgroup", "0::/pod\\x2d1/task");
  root_.put("proc/self/mountinfo",
            "30 20 0:25 /other /mnt rw - cgroup2 cgroup2 rw\n"
            "31 20 0:25 /pod\\134x2d1 /sys/fs/cgroup rw - cgroup2 cgroup2 rw,nsdelegate");
  root_.put("mnt/cpu.max", "100 1000");
  root_.put("sys/fs/cgroup/cpu.max", "max 1000");
  root_.put("sys/fs/cgroup/memory.max", "9000");
  root_.put("sys/fs/cgroup/task/cpu.max", "1500 1000");
  root_.put("sys/fs/cgroup/task/memory.max", "max");
  EXPECT_EQ(cpus(), 1.5);
  EXPECT_EQ(bytes(), 9000);
}

}  // namespace
}  // namespace cohort::test
