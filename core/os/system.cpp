#include "os/system.hpp"

#include <fmt/format.h>
#include <sched.h>
#include <sys/random.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdint>

#include "cohort/detail/limits.hpp"
#include "cohort/error.hpp"

namespace cohort::detail {

void throw_errno(std::string_view action) {
  const int code = errno;
  throw Error(fmt::format("{}: {}", action, describe_errno(code)));
}

std::string library_version() {
  return fmt::format("{}.{}.{}", COHORT_VERSION_MAJOR, COHORT_VERSION_MINOR, COHORT_VERSION_PATCH);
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
  std::array<cpu_set_t, cpu_limit / CPU_SETSIZE> sets{};
  std::vector<int> cpus;
  if (::sched_getaffinity(0, sizeof sets, sets.data()) != 0) return {0};
  for (int cpu = 0; cpu < cpu_limit; ++cpu) {
    if (CPU_ISSET_S(cpu, sizeof sets, sets.data())) cpus.push_back(cpu);
  }
  return cpus;
}

bool set_allowed_cpus(const std::vector<int>& cpus) noexcept {
  std::array<cpu_set_t, cpu_limit / CPU_SETSIZE> sets{};
  for (const int cpu : cpus) CPU_SET_S(cpu, sizeof sets, sets.data());
  return ::sched_setaffinity(0, sizeof sets, sets.data()) == 0;
}

}  // namespace cohort::detail
