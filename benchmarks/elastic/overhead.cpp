// What `Elastic` costs while nothing fails:
//
//     bench_elastic_overhead [BACKEND [ROUNDS]]
//
// Each round spawns two jobs of two ranks, one elastic and one not, in alternating order. Both hold
// 100 MB of state, and make steps of about 1 ms: a fixed amount of arithmetic, an all_reduce and an
// update. A job lasts for several of the beats that an elastic job's ranks exchange.
#include <algorithm>
#include <cohort/cohort.hpp>
#include <cstdio>

namespace {

using Clock = std::chrono::steady_clock;

template <class Action>
double seconds_of(const Action& action) {
  const Clock::time_point start = Clock::now();
  action();
  return cohort::Seconds(Clock::now() - start).count();
}

float compute(long rounds) {
  volatile float value = 1;
  for (long i = 0; i < rounds; ++i) value = (value * 0.5F) + 1;
  return value;
}

// Returns the mean seconds of a step. Without `rounds`, a step is only the update.
double time_steps(const std::string& backend, bool is_elastic, long rounds, int steps) {
  const auto rank = [&](int /*local_rank*/) {
    std::vector<float> weights(25'000'000);
    std::vector<float> gradient(1000);
    const auto backward = [&] {
      if (rounds == 0) return;
      std::ranges::fill(gradient, compute(rounds));
      cohort::all_reduce(gradient);
    };
    const std::function<void()> update = [&] { weights[0] += gradient[0]; };
    double seconds = 0;
    const auto loop = [&](const auto& commit) {
      cohort::barrier();
      seconds = seconds_of([&] {
        for (int step = 0; step < steps; ++step) {
          backward();
          commit();
        }
      });
    };
    if (is_elastic) {
      cohort::Elastic elastic;
      elastic.track("weights", weights);
      elastic.run([&] { loop([&] { elastic.commit(update); }); });
    } else {
      loop(update);
    }
    return seconds / steps;
  };
  cohort::Options options{.nproc_per_node = 2};
  if (is_elastic) options.settings["min_ranks"] = "1";
  return cohort::spawn(backend, rank, options).front();
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string backend = argc > 1 ? argv[1] : "shm";
  const int round_count = argc > 2 ? std::max(std::stoi(argv[2]), 1) : 21;
  constexpr long trial = 20'000'000;
  const auto rounds = static_cast<long>(trial * 1e-3 / seconds_of([] { compute(trial); }));

  std::vector<double> ratios;
  double plain = 0;
  for (int round = 0; round < round_count; ++round) {
    const bool is_elastic_first = round % 2 == 0;
    const double first = time_steps(backend, is_elastic_first, rounds, 1500);
    const double second = time_steps(backend, !is_elastic_first, rounds, 1500);
    ratios.push_back(is_elastic_first ? first / second : second / first);
    plain += (is_elastic_first ? second : first) / round_count;
  }
  std::ranges::sort(ratios);
  std::printf("a step takes %.3f ms; with Elastic, %.4f times as long (quartiles %.4f and %.4f)\n",
              1e3 * plain, ratios[ratios.size() / 2], ratios[ratios.size() / 4],
              ratios[3 * ratios.size() / 4]);
  constexpr int commits = 10'000'000;
  std::printf("a commit alone takes %.0f ns\n", 1e9 * (time_steps(backend, true, 0, commits) -
                                                       time_steps(backend, false, 0, commits)));
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
