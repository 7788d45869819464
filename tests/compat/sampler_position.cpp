// Saves or loads a ShardSampler's position, and prints the samples that follow it:
//
//     sampler_position save FILE STEPS   takes STEPS steps from the start, and saves
//     sampler_position load FILE
//
// It is built with an earlier release's headers and with today's, so it uses only what 1.0 has.
#include <cohort/torch/data.hpp>
#include <iostream>
#include <string>
#include <vector>

namespace {

// An epoch has 7 batches, so every 8th step is the end of one.
constexpr std::size_t samples = 101;
constexpr std::size_t global_batch = 16;
constexpr int printed_steps = 20;

// As a training loop does, it starts the next pass only after the step that ended the last one.
class Loop {
 public:
  std::string step() {
    if (pass_is_over_) sampler.reset();
    const auto share = sampler.next(global_batch);
    pass_is_over_ = !share;
    if (!share) return "end of the epoch";
    std::string line = "batch:";
    for (const std::size_t index : *share) line += ' ' + std::to_string(index);
    return line;
  }

  cohort::ShardSampler sampler{
      cohort::DistributedSampler(samples, {.seed = 7, .rank = 1, .world_size = 3})};

 private:
  bool pass_is_over_ = false;
};

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  Loop loop;
  if (words.size() == 3 && words[0] == "save") {
    for (int steps = std::stoi(words[2]); steps > 0; --steps) loop.step();
    torch::serialize::OutputArchive archive;
    loop.sampler.save(archive);
    archive.save_to(words[1]);
  } else if (words.size() == 2 && words[0] == "load") {
    torch::serialize::InputArchive archive;
    archive.load_from(words[1]);
    loop.sampler.load(archive);
  } else {
    throw cohort::Error("usage: sampler_position save FILE STEPS | load FILE");
  }
  for (int step = 0; step < printed_steps; ++step) std::cout << loop.step() << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
