// Random programs on each backend. A failure is shrunk to a short program. RC_PARAMS="seed=N
// max_success=M" tries others.
#include <rapidcheck.h>

#include <cstdlib>
#include <numeric>

#include "support/command.hpp"
#include "support/random_programs.hpp"
#include "support/ranks.hpp"

namespace cohort::test {
namespace {

class RandomPrograms : public testing::TestWithParam<std::string> {};
INSTANTIATE_TEST_SUITE_P(, RandomPrograms, testing::ValuesIn(backends_and_template()),
                         backend_name);

TEST_P(RandomPrograms, AgreeWithTheModel) {
  const std::string& backend = GetParam();
  // Starting MPI is slow, so it gets few, long programs.
  const bool slow_start = backend == "mpi" || backend == "horovod";
  const int programs = backend == "shm" ? 40 : slow_start ? 3 : 8;
  const std::string parameters = "seed=" + std::to_string(check::mix(backend.size(), backend[0])) +
                                 " max_success=" + std::to_string(programs);
  ::setenv("RC_PARAMS", parameters.c_str(), 0);

  EXPECT_TRUE(rc::check([&] {
    const int ranks = *rc::gen::element(2, 3, 4, 5);
    const bool fallbacks = *rc::gen::element(false, false, true);
    const bool checks = *rc::gen::element(true, true, false);
    const auto word = rc::gen::noShrink(rc::gen::resize(100, rc::gen::arbitrary<std::uint64_t>()));
    const Program program =
        *rc::gen::resize(slow_start ? 800 : 200, rc::gen::container<Program>(word));
    spawn(backend,
          [&](int) {
            check::Memory memory;
            Interpreter(memory).run(program);
          },
          {.nproc_per_node = ranks,
           .timeout = std::chrono::seconds(30),
           .settings = {{"plugin_path", test_plugins()},
                        {"force_fallbacks", fallbacks ? "on" : "off"},
                        {"checks", checks ? "on" : "off"}}});
  }));
}

TEST(RandomProgram, DisagreesWithTheModelOnAFaultyBackend) {
  Program program(1000);
  std::iota(program.begin(), program.end(), 0);
  check::Memory memory;
  const auto run = [&] {
    spawn("last_element", [&](int) { Interpreter(memory).run(program); },
          {.nproc_per_node = 2, .settings = {{"plugin_path", test_plugins()}}});
  };
  EXPECT_THAT(error_of<SpawnError>(run), ContainsRegex("reduce.*element [0-9]+ of"));
}

}  // namespace
}  // namespace cohort::test
