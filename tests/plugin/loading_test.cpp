// Finding and loading a plugin: one that is broken, and in a program that has changed directory or
// that holds a second copy of one of the plugin's libraries.
#include <fstream>
#include <map>

#include "plugin/imports.hpp"
#include "support/command.hpp"
#include "support/ranks.hpp"

namespace cohort::test {
namespace {

namespace fs = std::filesystem;

std::string second_copy() { return test_plugins() + "/libsecond_vendor.so"; }

// Runs loading_job, starting in the build folder.
Ended run_job(const std::vector<std::string>& arguments, const Environment& environment = {}) {
  std::vector<std::string> command{"env", "-C", build_dir(), "bin/loading_job"};
  command.insert(command.end(), arguments.begin(), arguments.end());
  return run_command(command, environment);
}

TEST(ChangedDirectory, BundledPluginsAndTheLaunchStubAreFound) {
  for (const std::string& backend : transports()) {
    EXPECT_EQ(run_job({backend, "chdir", "/"}, {{"LD_LIBRARY_PATH", "lib"}}).output,
              "the sum is 3\n");
  }
}

TEST(ChangedDirectory, RelativePathsHoldFromTheStartingFolderAndFromTheNewOne) {
  for (const std::string folder : {"test-plugins", "../test-plugins"}) {
    EXPECT_EQ(run_job({"template_c", "chdir", "bin"}, {{"COHORT_PLUGIN_PATH", folder}}).output,
              "the sum is 3\n");
    EXPECT_EQ(run_job({folder + "/libcohort_template_c.so", "chdir", "bin"}).output,
              "the sum is 3\n");
  }
}

TEST(ChangedDirectory, APluginsLibraryIsFoundThroughARelativeSearchPath) {
  const Ended ended = run_job({test_plugins() + "/libcohort_needs_library.so", "chdir", "/"},
                              {{"LD_LIBRARY_PATH", "nowhere:test-plugins"}});
  EXPECT_EQ(ended.output, "the sum is 3\n");
}

TEST(ChangedDirectory, AFreshCopyOfTheProgramFindsWhatItsParentFound) {
  const Ended ended = run_job({"test-plugins/libcohort_needs_library.so", "chdir", "/", "fresh"},
                              {{"LD_LIBRARY_PATH", "test-plugins"}});
  EXPECT_EQ(ended.output, "the sum is 3\n");
}

TEST(ChangedDirectory, WorkersFindThePluginThatTheScopeWasOpenedWith) {
  for (const std::string backend : {"template_c", "../test-plugins/libcohort_template_c.so"}) {
    const Ended ended = run_job({backend, "chdir", "bin", "chdir_later", "/"},
                                {{"COHORT_PLUGIN_PATH", "../test-plugins"}});
    EXPECT_EQ(ended.output, "the sum is 3\n");
  }
}

TEST(SecondCopy, APluginKeepsToItsOwnLibraryWhichCanUseTheStandardStreams) {
  const Ended ended =
      run_job({test_plugins() + "/apart/libcohort_greets.so", "load", second_copy()});
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  EXPECT_EQ(ended.status, 1);
  EXPECT_THAT(ended.output, AllOf(HasSubstr(second_copy()), HasSubstr("statically")));
#else
  EXPECT_EQ(ended.output, "out of own 1\nerr of own\nthe sum is 3\n");
#endif
}

TEST(SecondCopy, ALibraryThatTheProgramSharesWithThePluginIsNone) {
  const Ended ended = run_job({test_plugins() + "/apart/libcohort_greets.so", "load",
                               test_plugins() + "/libown_vendor.so"});
  EXPECT_EQ(ended.output, "out of own 1\nerr of own\nthe sum is 3\n");
}

TEST(SecondCopy, DoesNotDisturbAJobOnGlooWhateverThePluginsFileIsCalled) {
  SKIP_UNLESS(has_backend("gloo"), "Gloo");
  const TempDir folder;
  const fs::path renamed = folder.path() / "network.so";
  fs::copy_file(build_dir() / "lib/libcohort_gloo.so", renamed);
  for (const std::string& backend : {std::string("gloo"), renamed.string()}) {
    // With checks on, a barrier never reaches Gloo's own.
    EXPECT_EQ(run_job({backend, "load", second_copy()}, {{"COHORT_CHECKS", "off"}}).output,
              "the sum is 3\n");
  }
}

TEST(Imports, AreReadFromAWholeFileAndLeftOutOfADamagedOne) {
  const fs::path plugin = test_plugins() + "/apart/libcohort_greets.so";
  const detail::Imports imports = detail::read_imports(plugin);
  EXPECT_THAT(imports.libraries, testing::Contains("libown_vendor.so"));
  EXPECT_THAT(imports.symbols, AllOf(testing::Contains("_ZN6vendor5greetEv"),
                                     Not(testing::Contains("cohort_plugin_entry"))));

  const TempDir folder;
  const std::string whole = read_file(plugin);
  const std::string with_wild_sections = whole.substr(0, 64) + std::string(whole.size(), '\xff');
  for (const std::string& bytes : {std::string(), whole.substr(0, 40), whole.substr(0, 4096),
                                   with_wild_sections, std::string(100, 'x')}) {
    std::ofstream(folder.path() / "damaged") << bytes;
    EXPECT_THAT(detail::read_imports(folder.path() / "damaged").symbols, IsEmpty());
  }
  EXPECT_THAT(detail::read_imports(folder.path()).symbols, IsEmpty());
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

}  // namespace
}  // namespace cohort::test
