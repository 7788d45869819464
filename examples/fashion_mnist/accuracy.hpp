// Tests a model on all ranks together.
#pragma once

#include <cohort/cohort.hpp>

#include "model.hpp"

namespace fashion {

struct Accuracy {
  double share = 0;  ///< Of the samples that the model gets right.
  std::size_t samples = 0;
};

/// Collective. Each sample is tested on one rank.
inline Accuracy measure_accuracy(Model& model, const Dataset& test) {
  constexpr std::size_t samples_at_once = 128;
  const cohort::DistributedSampler once(test.size(),
                                        {.shuffle = false, .tail = cohort::Tail::exact});
  std::size_t correct = 0;
  std::size_t samples = 0;
  for (const cohort::Batch& batch : once.batches(0, samples_at_once)) {
    correct += model.forward(test, batch.indices).correct;
    samples += batch.indices.size();
  }
  samples = cohort::all_reduce_value(samples);
  return {1.0 * cohort::all_reduce_value(correct) / samples, samples};
}

}  // namespace fashion
