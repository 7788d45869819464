// Times the two exchanges that are compared with Horovod, and prints one JSON object for each.
// Usage: training_bench BACKEND [RANKS [REPETITIONS]]. With 0 ranks it joins the launcher's job.
#include <fmt/format.h>

#include <algorithm>
#include <cohort/cohort.hpp>

#include "os/deadline.hpp"
#include "os/text.hpp"

namespace {

using Tensors = std::vector<std::span<float>>;

// The 161 tensors of torchvision's ResNet-50, in forward order.
std::vector<cohort::Parameter> resnet50() {
  std::vector<cohort::Parameter> list;
  const auto add = [&](std::size_t count) {
    list.push_back({fmt::format("p{}", list.size()), count});
  };
  const auto convolution = [&](std::size_t in, std::size_t out, std::size_t side) {
    for (const std::size_t count : {in * out * side * side, out, out}) add(count);
  };
  convolution(3, 64, 7);
  std::size_t in = 64;
  std::size_t width = 64;
  for (const int blocks : {3, 4, 6, 3}) {
    for (int block = 0; block < blocks; ++block) {
      convolution(in, width, 1);
      convolution(width, width, 3);
      convolution(width, 4 * width, 1);
      if (block == 0) convolution(in, 4 * width, 1);
      in = 4 * width;
    }
    width *= 2;
  }
  add(in * 1000);
  add(1000);
  return list;
}

// Each repetition rewrites the tensors, as a backward pass would, and checks their average. Its
// time is that of the slowest rank.
void measure(std::string_view name, const Tensors& tensors, int repetitions,
             const std::function<void()>& exchange) {
  const int size = cohort::get_world_size();
  const int warm_up = std::max(2, repetitions / 10);
  std::vector<double> times;
  std::size_t floats = 0;
  std::size_t wrong = 0;
  for (int repetition = 0; repetition < warm_up + repetitions; ++repetition) {
    const auto value = [&](std::size_t tensor, std::size_t i, int offset) {
      return static_cast<float>(static_cast<int>((tensor + i + repetition) % 256) + offset);
    };
    const int mine = 2 * cohort::get_rank();
    for (std::size_t t = 0; t < tensors.size(); ++t) {
      for (std::size_t i = 0; i < tensors[t].size(); ++i) tensors[t][i] = value(t, i, mine);
    }
    cohort::barrier();
    const auto start = cohort::detail::Clock::now();
    exchange();
    const cohort::Seconds took = cohort::detail::Clock::now() - start;
    const double slowest = cohort::all_reduce_value(took.count(), cohort::Op::max);
    if (repetition >= warm_up) times.push_back(slowest);

    floats = 0;
    for (std::size_t t = 0; t < tensors.size(); ++t) {
      floats += tensors[t].size();
      for (std::size_t i = 0; i < tensors[t].size(); ++i) {
        wrong += tensors[t][i] != value(t, i, size - 1) ? 1 : 0;
      }
    }
  }
  if (wrong != 0) throw std::runtime_error(fmt::format("{}: {} wrong elements", name, wrong));
  if (!cohort::is_main_process()) return;

  std::string list;
  for (const double time : times) list += fmt::format("{}{:.7f}", list.empty() ? "" : ", ", time);
  std::ranges::sort(times);
  cohort::force_print(fmt::format(
      R"({{"case": "{}", "backend": "{}", "ranks": {}, "tensors": {}, "floats": {}, )"
      R"("median_seconds": {:.7f}, "seconds": [{}]}})",
      name, cohort::backend(), size, tensors.size(), floats, times[times.size() / 2], list));
}

void measure_resnet50(int repetitions) {
  cohort::GradientSync sync(resnet50());
  Tensors tensors(resnet50().size());
  for (std::size_t i = 0; i < tensors.size(); ++i) tensors[i] = sync.gradient(i);
  measure("resnet50", tensors, repetitions, [&] {
    for (std::size_t i = tensors.size(); i-- != 0;) sync.ready(i);
    sync.finish();
  });
}

void measure_named(int repetitions) {
  std::vector<std::vector<float>> storage(200, std::vector<float>(1024));
  const Tensors tensors(storage.begin(), storage.end());
  std::vector<std::string> names(tensors.size());
  for (std::size_t i = 0; i < names.size(); ++i) names[i] = fmt::format("layer{}.weight", i);
  cohort::Coordinator coordinator;
  std::vector<cohort::Work> works(tensors.size());
  measure("named_200x4KiB", tensors, repetitions, [&] {
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      works[i] = coordinator.all_reduce(names[i], tensors[i], cohort::Op::avg);
    }
    for (cohort::Work& work : works) work.wait();
  });
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 2 || argc > 4)
    throw std::runtime_error("usage: training_bench BACKEND [RANKS [REPETITIONS]]");
  using cohort::detail::parse_bounded;
  const int ranks = argc > 2 ? parse_bounded("RANKS", argv[2], 0, 1024) : 2;
  const int repetitions = argc > 3 ? parse_bounded("REPETITIONS", argv[3], 1, 100'000) : 15;
  cohort::Options options;
  if (ranks != 0) options.nproc_per_node = ranks;
  cohort::Parallel(argv[1], options).run([&](int /*local_rank*/) {
    measure_resnet50(repetitions);
    measure_named(20 * repetitions);
  });
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
