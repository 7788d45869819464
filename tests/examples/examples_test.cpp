// Runs the examples as a user would. benchmarks/training/fashion-matrix runs the full matrix.
#include <csignal>
#include <cstdio>
#include <fstream>
#include <regex>

#include "dataset.hpp"
#include "os/text.hpp"
#include "support/command.hpp"
#include "support/ranks.hpp"

namespace cohort::test {
namespace {

namespace fs = std::filesystem;

Ended fashion_mnist(const Words& arguments, Words command = {}) {
  command.push_back(program("fashion_mnist"));
  command.insert(command.end(), arguments.begin(), arguments.end());
  return run_command(command, {}, std::chrono::seconds(150));
}

std::vector<double> step_losses(const Ended& run) {
  EXPECT_EQ(run.status, 0) << run.output;
  std::vector<double> losses;
  for (const std::string& line : detail::split(run.output, '\n')) {
    if (line.starts_with("step=")) losses.push_back(std::stod(line.substr(line.rfind('=') + 1)));
  }
  return losses;
}

std::string header(std::initializer_list<std::uint32_t> numbers) {
  std::string bytes;
  for (const std::uint32_t number : numbers) {
    for (const int shift : {24, 16, 8, 0}) bytes.push_back(static_cast<char>(number >> shift));
  }
  return bytes;
}

void write(const fs::path& path, const std::string& bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
}

// Plain IDX files that hold the first of the real images, so that a run is short.
void write_subset(const fs::path& folder, const std::string& part, std::uint32_t count) {
  for (const auto& [name, head, item] :
       {std::tuple{"-images-idx3-ubyte", header({0x803, count, 28, 28}), fashion::pixels},
        {"-labels-idx1-ubyte", header({0x801, count}), 1}}) {
    const std::string source = std::string(fashion::default_folder) + "/t10k" + name + ".gz";
    const Ended plain = run_command({"gzip", "-dc", source});
    write(folder / (part + name), head + plain.output.substr(head.size(), count * item));
  }
}

class FashionMnist : public testing::Test {
 protected:
  void SetUp() override {
    SKIP_UNLESS(fs::exists(fashion::default_folder), "dataset-fashion-mnist");
  }

  const TempDir folder_;
};

TEST_F(FashionMnist, ReachesItsAccuracyOnAllTestImages) {
  const Ended run = fashion_mnist({"--backend", "shm", "--nproc", "2"});
  ASSERT_EQ(run.status, 0) << run.output;
  EXPECT_EQ(occurrences(run.output, "epoch="), 3);
  const std::string last = detail::split(run.output, '\n').back();
  ASSERT_THAT(last, testing::MatchesRegex("accuracy=0\\.[0-9]{4} samples=10000 loss=0\\.[0-9]{4}"));
  EXPECT_GE(std::stod(last.substr(last.find('=') + 1)), 0.845);
}

// Kills the rank of the latest generation that has all four, once that has begun.
void kill_one_of_four(Process& job, int victim, int generations_so_far) {
  ASSERT_TRUE(job.wait_for_output("/4 process=", 4 * generations_so_far));
  const std::string output = job.output();
  const std::string mark = "rank=" + std::to_string(victim) + "/4 process=";
  ::kill(std::stoi(output.substr(output.rfind(mark) + mark.size())), SIGKILL);
}

TEST_F(FashionMnist, AnElasticJobThatLosesThreeOfFourRanksReachesThatAccuracy) {
  Process job({program("fashion_mnist_elastic"), "--nproc", "4", "--backend", "shm", "--show-steps",
               "1000"},
              {{"COHORT_REPLACE_RANKS", "3"}});
  int generations = 0;
  for (const auto& [step, victim] : {std::pair(100, 0), {400, 2}, {700, 0}}) {
    ASSERT_TRUE(job.wait_for_output("step=" + std::to_string(step) + " loss")) << job.output();
    kill_one_of_four(job, victim, ++generations);
  }
  const Ended run = job.wait(std::chrono::seconds(150));
  ASSERT_EQ(run.status, 0) << run.output;
  EXPECT_EQ(occurrences(run.output, "/4 process="), 16);
  std::smatch found;
  ASSERT_TRUE(std::regex_search(run.output, found, std::regex("accuracy=(\\S+) samples=10000")));
  EXPECT_GE(std::stod(found[1]), 0.845);
}

TEST_F(FashionMnist, LossIsTheSameOnEveryBackendAndRankCount) {
  // The last batch has one sample, which leaves ranks with none.
  write_subset(folder_.path(), "train", (49 * 128) + 1);
  write_subset(folder_.path(), "t10k", 101);
  const auto losses = [&](Words arguments, const Words& launcher = {}) {
    arguments.insert(arguments.end(),
                     {"--data", folder_.path(), "--epochs", "1", "--show-steps", "50"});
    const Ended run = fashion_mnist(arguments, launcher);
    EXPECT_THAT(run.output, HasSubstr(" samples=101 "));
    return step_losses(run);
  };
  const std::vector<double> alone = losses({"--backend", "serial"});
  ASSERT_EQ(alone.size(), 50U);
  EXPECT_LT(alone[48], alone[0] / 2);
  const auto agrees = testing::Pointwise(testing::DoubleNear(1e-3), alone);
  EXPECT_THAT(losses({"--seed", "1"}), Not(agrees));
  for (const std::string& backend : backends()) {
    SCOPED_TRACE(backend);
    EXPECT_THAT(losses({"--backend", backend, "--nproc", "3"}), agrees);
    if (has_backend("mpi")) {
      EXPECT_THAT(losses({"--backend", backend}, {"mpirun", "-np", "2"}), agrees);
    }
  }
}

TEST_F(FashionMnist, ABadFileIsNamed) {
  const auto complaint = [&] {
    const Ended run = fashion_mnist({"--data", folder_.path(), "--nproc", "2"});
    EXPECT_EQ(run.status, 1);
    return run.output;
  };
  const fs::path images = folder_.path() / "train-images-idx3-ubyte";
  const fs::path labels = folder_.path() / "train-labels-idx1-ubyte";
  EXPECT_THAT(complaint(), HasSubstr("cannot open " + images.string()));
  std::string zipped = read_file(fs::path(fashion::default_folder) / "t10k-images-idx3-ubyte.gz");
  write(images.string() + ".gz", zipped.substr(0, 5000));
  EXPECT_THAT(complaint(), HasSubstr("train-images-idx3-ubyte.gz is cut short"));
  zipped[zipped.size() - 6] ^= 1;  // In the checksum.
  write(images.string() + ".gz", zipped);
  EXPECT_THAT(complaint(), HasSubstr("train-images-idx3-ubyte.gz is damaged"));

  const std::string image(fashion::pixels, 'x');
  for (const auto& [image_file, label_file, problem] :
       std::vector<std::tuple<std::string, std::string, std::string>>{
           {"<html>Not found</html>", "", "is not an IDX file"},
           {header({0x803, 4'000'000'000, 28, 28}) + image, "", "idx3-ubyte is cut short"},
           {header({0x803, 1, 32, 32}) + image, "", "28 by 28"},
           {header({0x803, 1, 28, 28}) + image, header({0x801, 2}) + "\1\1",
            "2 labels for 1 images"},
           {header({0x803, 1, 28, 28}) + image, header({0x801, 1}) + "x", "label above 9"}}) {
    write(images, image_file);
    write(labels, label_file);
    EXPECT_THAT(complaint(), HasSubstr(problem));
  }
}

TEST(FashionMnistArguments, AMistakeIsNamed) {
  for (const Words& words : {Words{"--epochs", "3x"}, {"--nproc", "0"}, {"--fast"}, {"shm"}}) {
    const Ended run = fashion_mnist(words);
    EXPECT_EQ(run.status, 2);
    EXPECT_THAT(run.output.substr(0, run.output.find('\n')), HasSubstr(words[0]));
  }
}

TEST(Hello, GreetsFromFourRanks) {
  const Ended run = run_command({program("hello"), "shm"});
  EXPECT_EQ(run.status, 0);
  EXPECT_THAT(run.output, HasSubstr("rank 3 on shm: the ranks add up to 6\n"));
  EXPECT_EQ(occurrences(run.output, "\n"), 4);
}

}  // namespace
}  // namespace cohort::test
