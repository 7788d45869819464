// How scripts/dependencies.bash keeps a conda environment and the build folders in step. A stand-in
// takes the place of micromamba, so nothing is downloaded.
#include <fstream>

#include "support/command.hpp"
#include "support/ranks.hpp"

namespace cohort::test {
namespace {

namespace fs = std::filesystem;

// Like the real one, it exits with 0 when it is interrupted.
constexpr const char* micromamba = R"(#!/bin/bash
prefix=$4
shift 7
[[ -z $COMPLAINT ]] || { echo "$COMPLAINT" >&2; exit 1; }
mkdir -p "$prefix"/{conda-meta,share/datasets/fashion-mnist}
for package; do
  [[ $package != "$INTERRUPTED_AT" ]] || exit 0
  touch "$prefix/conda-meta/${package%%[ =]*}-1.0-0.json"
done
)";

class CondaRoute : public testing::Test {
 protected:
  CondaRoute() {
    fs::create_directories(checkout_);
    fs::copy(source_dir() / "scripts", checkout_ / "scripts");
    list("dependencies:\n  - gxx\n  - fmt\n");
    std::ofstream(home_.path() / "micromamba") << micromamba;
    fs::permissions(home_.path() / "micromamba", fs::perms::owner_all);
  }

  void list(const std::string& text) const { std::ofstream(checkout_ / "environment.yml") << text; }

  void move_to(const std::string& name) {
    fs::rename(checkout_, home_.path() / name);
    checkout_ = home_.path() / name;
  }

  /// Does what scripts/demo does before it builds, and leaves the cache that CMake would.
  Ended prepare(Environment environment = {}) const {
    environment.emplace("HOME", home_.path());
    environment.emplace("XDG_DATA_HOME", "");
    environment.emplace("COHORT_DEPENDENCIES", "conda");
    constexpr const char* script = R"(
        PATH=$HOME:$PATH
        cd "$0"
        source scripts/dependencies.bash
        provide demo
        discard_if_stale build/demo
        mkdir -p build/demo
        printf '%s\n' "CMAKE_HOME_DIRECTORY:INTERNAL=$root" "${cmake_flags[@]}" >build/demo/CMakeCache.txt)";
    return run_command({"bash", "-euo", "pipefail", "-c", script, checkout_}, environment);
  }

  void expect_settled() const {
    const Ended ended = prepare();
    EXPECT_EQ(ended.status, 0);
    EXPECT_EQ(ended.output, "");
  }

 private:
  TempDir home_;
  fs::path checkout_ = home_.path() / "cohort";
};

TEST_F(CondaRoute, RepeatsAnInstallationThatWasInterrupted) {
  const Ended ended = prepare({{"INTERRUPTED_AT", "fmt"}});
  EXPECT_EQ(ended.status, 1);
  EXPECT_THAT(ended.output, HasSubstr("stopped before fmt"));
  EXPECT_THAT(prepare().output, HasSubstr("Installing"));
  expect_settled();
}

TEST_F(CondaRoute, ShowsWhyAnInstallationFailed) {
  const Ended ended = prepare({{"COMPLAINT", "unknown certificate"}});
  EXPECT_EQ(ended.status, 1);
  EXPECT_THAT(ended.output, HasSubstr("unknown certificate"));
}

TEST_F(CondaRoute, ReadsTheListAsPeopleEditIt) {
  list(
      "dependencies:\r\n# Tools\r\n  - gxx >=13,<15  # For nvcc\r\n\r\n#  - cmake\r\n  - "
      "'fmt=12'\r\n"
      "channels:\r\n  - conda-forge\r\n");
  EXPECT_THAT(prepare().output, HasSubstr(": gxx >=13,<15 fmt=12\n"));
  expect_settled();
}

TEST_F(CondaRoute, StartsAfreshInACheckoutThatMoved) {
  prepare();
  move_to("moved");
  EXPECT_THAT(prepare().output, AllOf(HasSubstr("Installing"), HasSubstr("in another place")));
  expect_settled();
}

TEST_F(CondaRoute, NeverMixesItsPackagesWithTheSystems) {
  const Environment system{{"COHORT_DEPENDENCIES", "system"}};
  prepare();
  EXPECT_THAT(prepare(system).output, HasSubstr("afresh"));
  EXPECT_THAT(prepare(system).output, Not(HasSubstr("afresh")));
  EXPECT_THAT(prepare().output, HasSubstr("afresh"));
  expect_settled();
}

TEST_F(CondaRoute, KeepsTheEnvironmentOutOfAPathWithSpaces) {
  move_to("my projects");
  EXPECT_THAT(prepare({{"XDG_DATA_HOME", "/my data"}}).output, HasSubstr("set XDG_DATA_HOME"));
  EXPECT_THAT(prepare().output, HasSubstr("/.local/share/cohort/conda-"));
  expect_settled();
}

}  // namespace
}  // namespace cohort::test
