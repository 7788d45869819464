// The example that ships a backend of its own.
#include "support/command.hpp"
#include "support/ranks.hpp"

namespace cohort::test {
namespace {

TEST(ShippedBackend, RunsItsProgramConformsAndLeavesNoFile) {
  const TempDir folder;
  const Environment environment{{"COHORT_MAILBOX_FOLDER", folder.path()}};
  EXPECT_EQ(run_command({program("ship_backend")}, environment).output,
            "the sum on mailbox is 6\n");
  const Ended ended =
      run_command({program("cohort"), "check", program("backends/libcohort_mailbox.so"), "-n", "2"},
                  environment);
  EXPECT_EQ(ended.status, 0) << ended.output;
  EXPECT_TRUE(std::filesystem::is_empty(folder.path()));
}

}  // namespace
}  // namespace cohort::test
