// Generated training loops give the result of one process. docs/testing.md says how to run more.
#include <cmath>
#include <cstdlib>
#include <iostream>

#include "support/ranks.hpp"
#include "torch/loops/training.hpp"

namespace cohort::test::loops {
namespace {

constexpr std::uint32_t quick_sample = 160;

std::uint32_t number_from(const char* variable, std::uint32_t otherwise) {
  const char* text = std::getenv(variable);
  return text != nullptr ? std::stoul(text) : otherwise;
}

// What each rank's error must hold.
std::string cause_of_mistake(const Program& program) {
  const std::string first = program.wrapper == Wrapper::optimizer ? "#0" : "layer0.weight";
  switch (program.mistake) {
    case Mistake::skips_without_find_unused:
      return "parameter " + first + " got no gradient";
    case Mistake::unfrozen_layer:
      return first + " is no longer frozen";
    case Mistake::added_layer:
      return "parameter added.weight";
    case Mistake::unknown_name:
      return "\"layer\", which matches nothing";
    case Mistake::sparse_buffer:
      return ".mask, which is not dense";
    default:
      return planned_failure;
  }
}

double largest_gap(const std::vector<double>& a, const std::vector<double>& b) {
  double gap = a.size() == b.size() ? 0 : NAN;
  for (std::size_t i = 0; i < a.size() && !std::isnan(gap); ++i) {
    if (!(std::abs(a[i] - b[i]) <= gap)) gap = std::abs(a[i] - b[i]);
  }
  return gap;
}

void run_program(const Program& program) {
  const auto title = c10::str("seed ", program.seed, " (", c10::Join(", ", program.features), ")");
  SCOPED_TRACE(title);
  if (program.mistake != Mistake::none) {
    EXPECT_THAT(error_of<std::exception>([&] { Trainer(program).train(); }),
                testing::HasSubstr(cause_of_mistake(program)));
    return;
  }
  std::vector<double> state;
  try {
    Trainer trainer(program);
    trainer.train();
    state = trainer.state();
  } catch (const std::exception& error) {
    // If the job has failed, its report holds the first cause and not this exception.
    std::cerr << title + ": " + error.what() + '\n';
    throw;
  }
  const auto states = world().all_gather_value(state);
  if (get_rank() != 0) return;

  Reference reference(program);
  const std::vector<double> start = reference.state(0);
  reference.train();
  EXPECT_GT(largest_gap(reference.state(0), start), 1e-4);
  for (int rank = 0; rank < program.ranks; ++rank) {
    EXPECT_LE(largest_gap(states[rank], reference.state(rank)),
              program.has(Layer::float_linear) ? 1e-5 : 1e-9)
        << "on rank " << rank;
  }
}

// Each spawn runs all of the programs that have its number of ranks.
void run_programs(const std::string& backend, std::uint32_t first, std::uint32_t count) {
  std::map<int, std::vector<Program>> by_ranks;
  for (std::uint32_t seed = first; seed < first + count; ++seed) {
    const Program program = Generator::draw(seed);
    by_ranks[program.ranks].push_back(program);
  }
  for (const auto& entry : by_ranks) {
    on_ranks(backend, entry.first, [&](int) {
      at::set_num_threads(1);
      for (const Program& program : entry.second) run_program(program);
    });
  }
}

TEST(TrainingLoops, AgreeWithOneProcessOrFailWithTheirCause) {
  const std::uint32_t first = number_from("LOOPS_SEED", 0);
  const std::uint32_t count = number_from("LOOPS_RUNS", quick_sample);
  run_programs("shm", first, count);

  std::map<std::string, int> tally;
  for (std::uint32_t seed = first; seed < first + count; ++seed) {
    for (const std::string& feature : Generator::draw(seed).features) ++tally[feature];
  }
  for (const auto& [feature, programs] : tally) std::cout << programs << '\t' << feature << '\n';
}

TEST(TrainingLoops, TheQuickSampleHasEveryFeature) {
  const auto features_of = [](std::uint32_t count) {
    std::set<std::string> features;
    for (std::uint32_t seed = 0; seed < count; ++seed) {
      Program program = Generator::draw(seed);
      // A program with a mistake shows nothing about its other features.
      if (program.mistake != Mistake::none) {
        program.features = {c10::str("mistake ", static_cast<int>(program.mistake))};
      }
      features.merge(program.features);
    }
    return features;
  };
  EXPECT_EQ(features_of(quick_sample), features_of(5000));
}

class TrainingLoopsOn : public testing::TestWithParam<std::string> {};

TEST_P(TrainingLoopsOn, AgreeOnThisBackendToo) { run_programs(GetParam(), 1000, 9); }

INSTANTIATE_TEST_SUITE_P(Each, TrainingLoopsOn, testing::ValuesIn(backends()), backend_name);

}  // namespace
}  // namespace cohort::test::loops
