// Shell commands that start supervised_job under each of cohort's supervisors.
#pragma once

#include <fmt/format.h>

#include <fstream>
#include <string>
#include <vector>

#include "support/command.hpp"
#include "support/ranks.hpp"

namespace cohort::test {

/// A test that runs under `cohort run`, and under a parent that forks or re-executes its workers.
class SupervisedTest : public testing::TestWithParam<std::string> {
 public:
  static auto supervisors() { return testing::Values("run", "fork", "reexecute"); }

 protected:
  static bool is_spawn() { return GetParam() != "run"; }

  /// The command for supervised_job with these arguments, on so many ranks.
  static std::string job(const std::string& arguments, int ranks = 2) {
    const std::string start = is_spawn()
                                  ? fmt::format("env COHORT_NPROC_PER_NODE={} {}", ranks,
                                                GetParam() == "fork" ? "" : "REEXECUTE=1")
                                  : fmt::format("{} run -n {} --", quoted_program("cohort"), ranks);
    return fmt::format("{} {} {}", start, quoted_program("supervised_job"), arguments);
  }

  static std::vector<std::string> bash(const std::string& script) { return {"bash", "-c", script}; }

  /// Holds back the job's victim until `release` is called.
  [[nodiscard]] Environment held(Environment environment = {}) const {
    environment["RELEASE_FILE"] = folder_.path() / "release";
    return environment;
  }
  void release() const { std::ofstream(folder_.path() / "release").close(); }

  TempDir folder_;
};

}  // namespace cohort::test
