// A training loop whose arithmetic is exact, so that any number of ranks, and any history of
// losses, must end with the bits that one process computes without cohort.
#pragma once

#include <cohort/cohort.hpp>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace cohort::test {

struct ExactTraining {
  enum class Exchange : std::uint8_t { all_reduce, gradient_sync, coordinator };
  /// Where in a step `hook` is called.
  enum class Point : std::uint8_t { entry, compute, apply, end };

  static constexpr std::size_t samples = 53;
  static constexpr std::size_t global_batch = 7;
  static constexpr std::size_t batches_per_epoch = 8;  // The last has four samples.
  static constexpr std::size_t width = 300;

  struct State {
    std::vector<float> weights;
    std::string history{};  ///< A letter for each step, which depends on that step's samples.

    // Only the first `width` weights are trained, but each step also marks one of the others.
    void update(const float* gradient, std::uint64_t step) {
      for (std::size_t i = 0; i < width; ++i) weights[i] = wrap((3 * weights[i]) + gradient[i]);
      weights[(step * 7919) % weights.size()] += 1;
      history += static_cast<char>('a' + (static_cast<int>(gradient[0]) % 26));
    }

    [[nodiscard]] std::uint64_t digest() const {
      std::uint64_t sum = std::hash<std::string>()(history);
      for (const float weight : weights) sum = (sum * 31) + static_cast<std::uint64_t>(weight);
      return sum;
    }
  };

  static float wrap(float value) { return static_cast<float>(static_cast<int>(value) % 1021); }

  static void add_sample(const State& state, std::size_t sample, float* gradient) {
    for (std::size_t i = 0; i < width; ++i)
      gradient[i] += wrap(state.weights[(i + sample) % width] * static_cast<float>(sample + i + 1));
  }

  [[nodiscard]] State initial_state() const { return {std::vector<float>(weight_count, 1)}; }

  /// The state after so many steps, in this process alone.
  [[nodiscard]] State expected(std::uint64_t step_count) const {
    const DistributedSampler all(samples, {.tail = Tail::exact, .rank = 0, .world_size = 1});
    State alone = initial_state();
    for (std::uint64_t step = 0; step < step_count; ++step) {
      const std::vector<std::size_t> order = all.indices(step / batches_per_epoch);
      const std::size_t first = step % batches_per_epoch * global_batch;
      std::vector<float> gradient(width);
      for (std::size_t at = first; at < std::min(first + global_batch, samples); ++at)
        add_sample(alone, order[at], gradient.data());
      alone.update(gradient.data(), step);
    }
    return alone;
  }

  void track(Elastic& elastic, State& state) const {
    elastic.track("weights", state.weights);
    elastic.track_value("history", state.history);
  }

  /// The body for `Elastic::run`.
  void loop(Elastic& elastic, State& state) const {
    const auto reach = [&](Point point) { hook ? hook(point, elastic.step()) : void(); };
    reach(Point::entry);
    const DistributedSampler sampler(samples, {.tail = Tail::exact});
    std::optional<GradientSync> sync;
    std::optional<Coordinator> coordinator;
    if (exchange == Exchange::gradient_sync)
      sync.emplace(std::vector<Parameter>{{"w", width}},
                   GradientSyncOptions{.combine = Combine::sum});
    if (exchange == Exchange::coordinator) coordinator.emplace();
    std::vector<float> own(width);
    const std::span<float> gradient = sync ? sync->gradient(0) : std::span(own);

    while (elastic.step() < steps) {
      const std::uint64_t step = elastic.step();
      std::ranges::fill(gradient, 0);
      const auto batches =
          sampler.batches(step / batches_per_epoch, global_batch, step % batches_per_epoch);
      for (const std::size_t sample : batches.front().indices)
        add_sample(state, sample, gradient.data());
      reach(Point::compute);
      if (sync) {
        sync->ready(0);
        sync->finish();
      } else if (coordinator) {
        coordinator->all_reduce("w", gradient).wait();
      } else {
        all_reduce(gradient);
      }
      elastic.commit([&] {
        reach(Point::apply);
        state.update(gradient.data(), step);
      });
    }
    reach(Point::end);
  }

  /// Returns the digest of the final state.
  [[nodiscard]] std::uint64_t run() const {
    State state = initial_state();
    Elastic elastic;
    track(elastic, state);
    elastic.run([&] { loop(elastic, state); });
    return state.digest();
  }

  std::uint64_t steps = 20;
  std::size_t weight_count = 1000;
  Exchange exchange = Exchange::all_reduce;
  std::function<void(Point point, std::uint64_t step)> hook{};
};

}  // namespace cohort::test
