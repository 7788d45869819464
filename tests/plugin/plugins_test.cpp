// The plugin boundary: outside plugins, faulty ones, and ones that cannot be loaded.
#include <fstream>

#include "cohort/dist_model.hpp"
#include "plugin/layout.h"
#include "support/test_plugins.hpp"

namespace cohort::test {
namespace {

using testing::AllOf;
using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;

Ended check(const std::string& backend, const std::vector<std::string>& more = {}) {
  std::vector<std::string> command{program("cohort"), "check", backend, "-n", "3"};
  command.insert(command.end(), more.begin(), more.end());
  return run_command(command,
                     {{"COHORT_PLUGIN_PATH", test_plugins()}, {"COHORT_STARTUP_TIMEOUT", "30"}});
}

void expect_conforms(const std::string& backend) {
  const Ended ended = check(backend);
  EXPECT_EQ(ended.status, 0) << ended.output;
  EXPECT_THAT(ended.output,
              AllOf(ContainsRegex("all_gather +native"), ContainsRegex("reduce_scatter_v +derived"),
                    ContainsRegex("send +unsupported"), HasSubstr(": passed\n")));
}

TEST(Boundary, APluginInPlainCConforms) { expect_conforms("template_c"); }
TEST(Boundary, ATableShorterThanTheHostsLoads) { expect_conforms("shorter"); }
TEST(Boundary, ATableLongerThanTheHostsLoads) { expect_conforms("longer"); }
TEST(Boundary, APluginBuiltFromTheFirstHeaderConforms) { expect_conforms("frozen"); }

TEST(Boundary, APluginFromClangWithTheOtherStringAbiConforms) {
  const std::string plugin = test_plugins() + "/clang/libcohort_template.so";
  SKIP_UNLESS(std::filesystem::exists(plugin), "clang++");
  const std::string string_of_this_abi = "__cxx1112basic_string";
  ASSERT_GT(occurrences(read_file(build_dir() / "lib/libcohort.so"), string_of_this_abi), 0);
  ASSERT_EQ(occurrences(read_file(plugin), string_of_this_abi), 0);
  expect_conforms(plugin);
}

TEST(Boundary, NoFieldOrConstantOfTheFirstHeaderHasChanged) {
  std::size_t i = 0;
  for (; frozen_layout[i].name != nullptr; ++i) {
    EXPECT_EQ(current_layout[i].value, frozen_layout[i].value) << frozen_layout[i].name;
  }
  EXPECT_GT(i, 100);
}

// `detail` is a pattern for the rest of the row.
void expect_failure(const std::string& backend, const std::string& row, const std::string& detail,
                    const std::vector<std::string>& more = {}) {
  const Ended ended = check(backend, more);
  EXPECT_EQ(ended.status, 1) << ended.output;
  EXPECT_THAT(ended.output, ContainsRegex("(^|\n)" + row + " +failed: [^\n]*" + detail));
  EXPECT_THAT(ended.output, HasSubstr(backend + " with 3 ranks: failed " + row));
}

TEST(FaultyPlugin, WithAWrongLastElementFailsAllReduce) {
  expect_failure("last_element", "all_reduce", "9 float32.*on rank 2, element 8 of the output");
}

TEST(FaultyPlugin, ThatIsWrongOnlyForLargeBuffersFailsAllReduce) {
  expect_failure("large_only", "all_reduce", "on rank 2, element [0-9]{5}",
                 {"--only", "all_reduce"});
}

TEST(FaultyPlugin, ThatWritesPastTheOutputFailsAllReduce) {
  expect_failure("overruns", "all_reduce", "element 9 .*beyond its bounds",
                 {"--only", "all_reduce"});
}

TEST(FaultyPlugin, WithABarrierThatDoesNotWaitFailsBarrier) {
  expect_failure("no_wait", "barrier", "returned before rank [02] had entered");
}

TEST(FaultyPlugin, ThatGathersOutOfOrderFailsAllGather) {
  expect_failure("out_of_order", "all_gather", "element 0 of the output");
}

TEST(FaultyPlugin, ThatHangsFailsAtItsDeadline) {
  expect_failure("hangs", "all_reduce", "all_reduce", {"--timeout", "2", "--only", "all_reduce"});
}

TEST(FaultyPlugin, ThatCrashesFailsTheRowItWasIn) {
  expect_failure("crashes", "all_reduce", "rank 2.*SIGKILL");
}

TEST(FaultyPlugin, ThatReportsAnErrorHasItShown) {
  expect_failure("gives_up", "all_reduce", "the wire is cut");
}

TEST(FaultyPlugin, ThatCannotFinalizeFails) {
  const Ended ended = check("bad_end", {"--only", "values"});
  EXPECT_EQ(ended.status, 1);
  EXPECT_THAT(ended.output, ContainsRegex("failed; the job ended: .*did not finalize.*no way out"));
}

TEST(FaultyPlugin, WithAWrongLocalRankFails) {
  const Ended ended = check("bad_local_rank");
  EXPECT_EQ(ended.status, 1);
  EXPECT_THAT(ended.output, HasSubstr("(local rank 0), but it is"));
}

TEST(FaultyPlugin, WhoseInstancesCannotRunAtOnceFailsThreads) {
  expect_failure("one_at_a_time", "threads", "", {"--only", "threads"});
}

TEST(FaultyPlugin, FailsOnEveryRankOfALaunchersJob) {
  const Ended ended = run_command({program("cohort"), "run", "-n", "2", "--", program("cohort"),
                                   "check", test_plugins() + "/libcohort_last_element.so"});
  EXPECT_EQ(ended.status, 1);
  EXPECT_THAT(ended.output, ContainsRegex("all_reduce +failed: [^\n]*on rank 1, element 8"));
}

std::string load_error(const std::string& backend, const std::string& path = test_plugins()) {
  return error_of([&] { Parallel(backend, {.settings = {{"plugin_path", path}}}); });
}

TEST(Loading, FailsWithADifferentErrorForEachCause) {
  EXPECT_THAT(load_error("shn"), AllOf(HasSubstr("did you mean"), HasSubstr("shm")));
  EXPECT_THAT(load_error("nothing_like_it"),
              AllOf(HasSubstr("nothing_like_it"), HasSubstr(test_plugins()),
                    HasSubstr(build_dir() / "lib"), Not(HasSubstr("did you mean"))));
  EXPECT_THAT(load_error("needs_library"),
              AllOf(HasSubstr("libcohort_needs_library.so"), HasSubstr("libcohort_no_entry.so")));
  EXPECT_THAT(load_error("other_abi"), ContainsRegex("ABI.* 99"));
  EXPECT_THAT(load_error("cannot_run"), HasSubstr("no such card in this machine"));
  EXPECT_THAT(load_error("no_entry"), HasSubstr("cohort_plugin_entry"));
  EXPECT_THAT(load_error("too_short"), HasSubstr("mandatory"));
  EXPECT_THAT(load_error("no_submit"), HasSubstr("mandatory"));

  const TempDir folder;
  std::ofstream(folder.path() / "libcohort_text.so") << "not a shared object\n";
  EXPECT_THAT(load_error("text", folder.path()), HasSubstr(folder.path() / "libcohort_text.so"));

  on_ranks("shm", 2, [](int rank) { EXPECT_EQ(all_reduce_value(rank + 1), 3); });
}

TEST(Loading, SuggestsNcclForNclWhetherOrNotItIsInstalled) {
  EXPECT_THAT(load_error("ncl"), ContainsRegex("did you mean \"?nccl"));
}

TEST(Loading, ListsBrokenPluginsWithTheirProblems) {
  ::setenv("COHORT_PLUGIN_PATH", test_plugins().c_str(), 1);
  std::map<std::string, std::string> problems;
  for (const BackendInfo& info : describe_backends()) problems[info.name] = info.problem;
  const std::vector<std::string> available = available_backends();
  ::unsetenv("COHORT_PLUGIN_PATH");
  EXPECT_THAT(problems["cannot_run"], HasSubstr("no such card"));
  EXPECT_THAT(problems["other_abi"], HasSubstr("99"));
  EXPECT_THAT(available, testing::IsSupersetOf({"shm", "template", "template_c"}));
  EXPECT_THAT(available, Not(testing::Contains("cannot_run")));
}

TEST(Loading, NeverLooksInTheWorkingDirectory) {
  const Ended ended =
      run_command({"env", "-C", test_plugins(), "COHORT_PLUGIN_PATH=:", program("cohort"), "check",
                   "template", "-n", "1"});
  EXPECT_EQ(ended.status, 1);
  EXPECT_THAT(ended.output, AllOf(HasSubstr("template"), Not(HasSubstr("all_reduce"))));
}

// For one rank only.
class Lonely final : public DistModel {
 public:
  explicit Lonely(const Host& host) {
    if (host.setting("lonely_mood") == "bad") throw 42;
  }
  static BackendFacts probe() { return {.settings = "lonely_mood"}; }
  [[nodiscard]] int get_rank() const override { return 0; }
  [[nodiscard]] int get_local_rank() const override { return 0; }
  [[nodiscard]] int get_world_size() const override { return 1; }
  void all_reduce(const Call& call) override { broadcast(call); }
  void all_gather(const Call& call) override { broadcast(call); }
  void broadcast(const Call& call) override {
    if (call.input().count() == 0) return;
    std::memmove(call.output().data(), call.input().data(), call.input().size_bytes());
  }
  void barrier(const Call& /*call*/) override {}
  void finalize() override {}

  // Helpers that only share a name with an operation, and an override that is overloaded.
  void gather(int /*socket*/) {}
  void scatter(const Call& /*call*/) noexcept override {}
  void scatter(int /*socket*/) {}

 private:
  void reduce(int /*socket*/) {}
};

TEST(Registering, MakesALinkedBackendKnownWithItsSettings) {
  static const cohort_plugin table = make_plugin<Lonely>("lonely");
  cohort_text error{};
  ASSERT_EQ(cohort_register_plugin(&table, &error), COHORT_PLUGIN_OK) << error.text;
  {
    const Parallel parallel("lonely", {.settings = {{"lonely_mood", "good"}}});
    EXPECT_EQ(backend(), "lonely");
    EXPECT_EQ(all_reduce_value(2.5F), 2.5F);
    EXPECT_EQ(world().support(Operation::broadcast), Support::native);
    EXPECT_EQ(world().support(Operation::gather), Support::derived);
    EXPECT_EQ(world().support(Operation::reduce), Support::derived);
    EXPECT_EQ(world().support(Operation::scatter), Support::native);
  }
  EXPECT_THAT(error_of([] { Parallel("lonely", {.settings = {{"lonely_mood", "bad"}}}); }),
              HasSubstr("not a std::exception"));
  EXPECT_THAT(error_of([] { Parallel("lonely", {.settings = {{"lonely_mod", "good"}}}); }),
              HasSubstr("lonely_mood"));
}

#ifdef WITH_EXAMPLES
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
#endif

}  // namespace
}  // namespace cohort::test
