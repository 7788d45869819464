// A plugin that never returns from a call, and has no way to abort it.
#include <fstream>

#include "support/command.hpp"
#include "support/ranks.hpp"

namespace cohort::test {
namespace {

TEST(ForcedExit, CallsTheApplicationsHandlerWithTheCause) {
  const TempDir folder;
  static std::filesystem::path note;
  note = folder.path() / "cause";
  const auto body = [](int /*rank*/) {
    const ForcedExitHandler handler = [](const char* cause) { std::ofstream(note) << cause; };
    EXPECT_EQ(set_forced_exit_handler(handler), nullptr);
    EXPECT_EQ(set_forced_exit_handler(handler), handler);
    std::vector<float> data(2000);
    all_reduce(data, Op::sum, {.timeout = Seconds(0.2)});
  };
  const std::string error = failure_of(test_plugins() + "/libcohort_hangs.so", 1, body);
  EXPECT_THAT(read_file(note), ContainsRegex("^all_reduce #1 at .* timed out after 0.2 s"));
  EXPECT_THAT(error, HasSubstr(read_file(note)));
}

}  // namespace
}  // namespace cohort::test
