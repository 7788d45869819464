// scripts/test-gpu, rehearsed from a bundle in a bare folder. The stand-in plays a machine with one
// GPU, whose only NCCL and CUDA runtime are those of PyTorch's wheels.
#include <csignal>
#include <filesystem>
#include <sstream>

#include "support/command.hpp"
#include "support/ranks.hpp"

namespace cohort::test {
namespace {

namespace fs = std::filesystem;

std::string script() { return source_dir() / "scripts/test-gpu"; }

class Bundle : public testing::Test {
 protected:
  void SetUp() override {
    SKIP_UNLESS(is_installed("python3"), "python3");
    const Ended made =
        run_command({script(), "--build", build_dir(), "--bundle", bundle_, "--without-nccl"});
    ASSERT_EQ(made.status, 0) << made.output;
    folder_.put("site/torch/__init__.py", "raise RuntimeError('importing torch takes too long')");
    for (const fs::path& file : fs::directory_iterator(standin_folder())) {
      const std::string name = file.filename();
      std::string place = "driver";
      if (name.starts_with("libnccl")) place = "site/nvidia/nccl/lib";
      if (name.starts_with("libcudart")) place = "site/nvidia/cu13/lib";
      fs::create_directories(path(place));
      fs::create_symlink(file, path(place) / name);
    }
  }

  [[nodiscard]] fs::path path(const std::string& name) const { return folder_.path() / name; }

  [[nodiscard]] Words command(const Words& arguments) const {
    Words words{"env", "-C", "/", bundle_ / "test-gpu"};
    words.insert(words.end(), arguments.begin(), arguments.end());
    return words;
  }

  [[nodiscard]] Environment machine() const {
    return {
        {"LD_LIBRARY_PATH", path("driver")}, {"PYTHONPATH", path("site")}, {"STANDIN_GPUS", "1"}};
  }

  [[nodiscard]] Ended run(const Words& arguments) const {
    return run_command(command(arguments), machine(), std::chrono::seconds(170));
  }

  // `cases` are branches of a shell's `case` on the scenario's name, which run in its place.
  void replace_scenarios(const std::string& cases) const {
    const fs::path scenarios = bundle_ / "bin/gpu_scenarios";
    fs::rename(scenarios, bundle_ / "bin/gpu_scenarios.real");
    folder_.put("a bundle/bin/gpu_scenarios",
                "#!/bin/sh\ncase $1 in " + cases + " esac\nexec \"$0.real\" \"$@\"");
    fs::permissions(scenarios, fs::perms::owner_all);
  }

  TempDir folder_;
  fs::path bundle_ = path("a bundle");
};

TEST_F(Bundle, RunsEveryStepOrSaysWhyNot) {
  SKIP_UNLESS(fs::exists(program("versus_nccl")), "the benchmarks");
  EXPECT_FALSE(fs::exists(bundle_ / "lib/libnccl.so.2"));
  const Ended ended = run({"--quick", "--logs", path("logs")});
  EXPECT_EQ(ended.status, 0) << ended.output;

  const std::string summary = read_file(path("logs/summary.txt"));
  const std::map<std::string, std::string> others{
      {"example", "skipped: the stand-in runs no kernel"},
      {"libtorch", "skipped: found no PyTorch with headers"},
      {"enqueue-cost", "ran"},
      {"versus-nccl", "ran"}};
  std::istringstream steps(run({"--list"}).output);
  int count = 0;
  for (std::string step, rest; steps >> step && std::getline(steps, rest); ++count) {
    const std::string result = others.contains(step) ? others.at(step) : "passed\n";
    EXPECT_THAT(summary, ContainsRegex("\n" + step + " +[1-4] +[0-9]+ s  " + result));
  }
  EXPECT_EQ(count, 17);
  for (const std::string& line :
       {"libnccl: " + path("site/nvidia/nccl/lib").string(),
        "libcudart: " + path("site/nvidia/cu13/lib").string(), std::string("Nothing ran on a GPU"),
        std::string("Ranks shared a GPU"), std::string("a group of 3 ranks takes")}) {
    EXPECT_THAT(summary, HasSubstr(line));
  }
  EXPECT_THAT(read_file(path("logs/check-device.log")), ContainsRegex("dead_rank +passed"));
  EXPECT_THAT(read_file(path("logs/versus-nccl.log")), ContainsRegex(" 1024 .*(met|missed)"));
}

TEST_F(Bundle, UsesOnlyTheGpusAskedFor) {
  Environment four = machine();
  four["STANDIN_GPUS"] = "4";
  const Ended two = run_command(command({"--quick", "--gpus", "2", "transfers"}), four);
  EXPECT_EQ(two.status, 0) << two.output;
  EXPECT_THAT(two.output, AllOf(HasSubstr("GPUs: 2"), ContainsRegex("transfers +2 .* passed")));

  four["CUDA_VISIBLE_DEVICES"] = "3";
  const Ended too_many = run_command(command({"--gpus", "2", "transfers"}), four);
  EXPECT_EQ(too_many.status, 2);
  EXPECT_THAT(too_many.output, HasSubstr("--gpus is 2, but the number of visible GPUs is 1"));
}

TEST_F(Bundle, GoesOnAfterAStepThatFailsAndOneThatHangs) {
  // The step that hangs ignores SIGTERM, and has a child in another session.
  replace_scenarios(
      "machine) echo GPUs: 1; exit;; average-tail) trap '' TERM; setsid sleep 600 & sleep 600;;"
      "training) echo a wrong sum; exit 7;; *) exit;;");
  const Ended ended = run({"--deadline", "18", "average-tail", "training", "transfers", "groups",
                           "allocation", "recovery", "graphs"});
  EXPECT_EQ(ended.status, 1);
  EXPECT_THAT(ended.output, ContainsRegex("average-tail .* FAILED: it was ended after its [1-3] s\n"
                                          "training .* FAILED with status 7: a wrong sum\n"
                                          "transfers .* passed\n"));
  EXPECT_THAT(ended.output, testing::EndsWith(" s: average-tail training\n"));
}

TEST_F(Bundle, EndsItsStepWhenItIsTerminated) {
  replace_scenarios("training) setsid sleep 600 & echo started; sleep 600;;");
  Process running(command({"--logs", path("logs"), "training"}), machine());
  ASSERT_TRUE(comes_true([&] { return read_file(path("logs/training.log")) == "started\n"; }));
  ::kill(running.pid(), SIGTERM);
  const Ended ended = running.wait();
  EXPECT_EQ(ended.status, 128 + SIGTERM);
  EXPECT_EQ(ended.survivors, 0);
}

TEST_F(Bundle, ReportsAMissingDriver) {
  if (fs::exists("/dev/nvidiactl") || fs::exists("/dev/dxg")) {
    GTEST_SKIP() << "this machine has a driver; run scripts/test-gpu";
  }
  const Ended ended = run_command(command({"bench"}));
  EXPECT_EQ(ended.status, 1);
  EXPECT_THAT(ended.output,
              AllOf(HasSubstr("no NVIDIA driver is installed"), HasSubstr("no step was run")));
}

TEST(GpuScript, NamesABadArgument) {
  const auto expect_refusal = [](const Words& arguments, const std::string& text) {
    Words command{script(), "--build", "/no/such/build"};
    command.insert(command.end(), arguments.begin(), arguments.end());
    const Ended ended = run_command(command);
    EXPECT_EQ(ended.status, 2);
    EXPECT_THAT(ended.output, HasSubstr(text));
  };
  expect_refusal({"--fast"}, "there is no option --fast");
  expect_refusal({"trainig"}, "there is no step 'trainig'");
  expect_refusal({"--logs"}, "--logs needs a value");
  expect_refusal({"--deadline", "10m"}, "--deadline is '10m'");
  expect_refusal({"--gpus", "0"}, "--gpus is '0'");
  expect_refusal({"--ranks", "1"}, "--ranks is '1'");
  expect_refusal({"--bundle", "/"}, "/ exists already");
  expect_refusal({}, "/no/such/build has no bin/cohort");
}

TEST(Comparisons, WithDirectNcclRunOnTwoRanks) {
  SKIP_UNLESS(fs::exists(program("versus_nccl")), "the benchmarks");
  const Environment environment{{"LD_LIBRARY_PATH", standin_folder()},
                                {"COHORT_NPROC_PER_NODE", "2"}};
  for (const Words& command :
       {Words{program("versus_nccl"), "1024", "1"}, Words{program("enqueue_cost"), "1"}}) {
    const Ended ended = run_command(command, environment);
    // The stand-in's times mean nothing, so the target may be missed.
    EXPECT_THAT(ended.status, testing::AnyOf(0, 3)) << ended.output;
    EXPECT_THAT(ended.output, ContainsRegex("ranks: 2.*( 1024|all_reduce_async) .*(met|missed)"));
  }
}

}  // namespace
}  // namespace cohort::test
