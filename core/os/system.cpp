#include "os/system.hpp"

#include <fmt/format.h>
#include <sched.h>
#include <sys/random.h>
#include <unistd.h>

#include <array>
#include <filesystem>
#include <fstream>
#include <system_error>

#include "cohort/detail/limits.hpp"
#include "cohort/error.hpp"
#include "os/cgroup.hpp"

namespace cohort::detail {
namespace {

// cgroup v2 keeps "quota period" in one file, and v1 in two.
double quota_in(const std::filesystem::path& folder) {
  double quota = 0;
  double period = 0;
  if (!(std::ifstream(folder / "cpu.max") >> quota >> period)) {
    std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
    std::ifstream(folder / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? quota / period : 0;
}

}  // namespace

void throw_errno(std::string_view action) {
  const int code = errno;
  throw Error(fmt::format("{}: {}", action, describe_errno(code)));
}

std::string host_name() {
  std::array<char, 256> name{};
  if (::gethostname(name.data(), name.size() - 1) != 0) throw_errno("cannot read the host name");
  return name.data();
}

std::string random_token() {
  std::array<std::uint64_t, 2> bits{};
  if (::getentropy(bits.data(), sizeof bits) != 0) throw_errno("cannot get random bytes");
  return fmt::format("{:016x}{:016x}", bits[0], bits[1]);
}

std::vector<int> allowed_cpus() {
  std::array<cpu_set_t, 8> sets{};
  std::vector<int> cpus;
  if (::sched_getaffinity(0, sizeof sets, sets.data()) != 0) return {0};
  for (int cpu = 0; cpu < static_cast<int>(sizeof sets * 8); ++cpu) {
    if (CPU_ISSET_S(cpu, sizeof sets, sets.data())) cpus.push_back(cpu);
  }
  return cpus;
}

double cpu_quota(const std::filesystem::path& root) {
  double tightest = 0;
  for (const Cgroup& group : cgroups_of("cpu", root)) {
    const double quota = quota_in(group.folder);
    if (quota > 0 && (tightest == 0 || quota < tightest)) tightest = quota;
  }
  return tightest;
}

}  // namespace cohort::detail
