// The fixture of tests that run fault_job. The job's timeout is far beyond each test's deadline
// unless the test is about it, so no case passes by timing out.
#pragma once

#include <string>
#include <tuple>

#include "support/ranks.hpp"
#include "support/running_job.hpp"

namespace cohort::test {

/// Its parameters are a backend, and how the job is started.
class Faults : public testing::TestWithParam<std::tuple<std::string, Start>> {
 public:
  static constexpr int ranks = 3;

  static std::string backend() { return std::get<0>(GetParam()); }
  static Start start() { return std::get<1>(GetParam()); }
  static bool under_mpirun() { return start() == Start::launched && uses_mpi(backend()); }

  static Ended run(const std::string& scenario, int victim, const Environment& environment = {}) {
    RunningJob job(fault_job(backend(), scenario, victim), start(), ranks, environment);
    return job.finish(scenario.starts_with("stop") ? victim : -1);
  }

  /// The parent and every survivor name the victim. mpirun may kill survivors before they can, but
  /// the cause is printed all the same.
  static void expect_blamed(const Ended& ended, const std::string& type, int victim,
                            const std::string& cause) {
    SCOPED_TRACE(ended.output);
    const std::string blame = " blaming " + std::to_string(victim) + " at ";
    EXPECT_NE(ended.status, 0);
    EXPECT_THAT(ended.output, HasSubstr(cause));
    EXPECT_EQ(occurrences(ended.output, " blaming "), occurrences(ended.output, blame));
    EXPECT_EQ(occurrences(ended.output, "main caught SpawnError" + blame),
              start() == Start::spawned ? 1 : 0);
    for (int rank = 0; rank < ranks && !under_mpirun(); ++rank) {
      if (rank == victim) continue;
      EXPECT_THAT(ended.output,
                  HasSubstr("worker " + std::to_string(rank) + " caught " + type + blame));
    }
  }
};

/// For cases that do not depend on how the job was started.
using SpawnedFaults = Faults;

/// The parameters for every transport, started in each of these ways.
template <class... Starts>
auto each_transport(Starts... starts) {
  return testing::Combine(testing::ValuesIn(transports_and_nccl()), testing::Values(starts...));
}

inline std::string name_case(const testing::TestParamInfo<Faults::ParamType>& info) {
  return std::get<0>(info.param) +
         (std::get<1>(info.param) == Start::spawned ? "_spawned" : "_launched");
}

}  // namespace cohort::test
