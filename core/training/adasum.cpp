// Each rank takes one slice of every rank's data and folds the whole tree for that slice, so the
// data crosses twice, as in an all_reduce, and only dot products travel in between.
#include "training/adasum.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "training/numbers.hpp"

namespace cohort::detail {
namespace {

double coefficient(double dot, double squared_norm) {
  const double tiny = std::sqrt(std::numeric_limits<double>::min());
  return squared_norm < tiny ? 1 : 1 - (dot / (2 * squared_norm));
}

// Folds the rows of `slices`, one per rank, into the first. Tensor t is columns edges[t] to
// edges[t + 1], which may be none.
template <class T>
void fold(const Communicator& comm, std::vector<T>& slices, const std::vector<std::size_t>& edges,
          const CallOptions& options) {
  const auto ranks = static_cast<std::size_t>(comm.get_world_size());
  for (std::size_t gap = 1; gap < ranks; gap *= 2) {
    const auto for_each_pair = [&](const auto& visit) {
      for (std::size_t row = 0; row + gap < ranks; row += 2 * gap) {
        for (std::size_t t = 0; t + 1 < edges.size(); ++t) {
          T* const a = slices.data() + (row * edges.back()) + edges[t];
          visit(a, a + (gap * edges.back()), edges[t + 1] - edges[t]);
        }
      }
    };

    std::vector<double> dots;
    for_each_pair([&](const T* a, const T* b, std::size_t count) {
      double ab = 0;
      double aa = 0;
      double bb = 0;
      for (std::size_t i = 0; i < count; ++i) {
        ab += double{a[i]} * b[i];
        aa += double{a[i]} * a[i];
        bb += double{b[i]} * b[i];
      }
      dots.insert(dots.end(), {ab, aa, bb});
    });
    comm.all_reduce(dots, Op::sum, options);

    const double* next = dots.data();
    for_each_pair([&](T* a, const T* b, std::size_t count) {
      const double of_a = coefficient(next[0], next[1]);
      const double of_b = coefficient(next[0], next[2]);
      next += 3;
      for (std::size_t i = 0; i < count; ++i) a[i] = static_cast<T>((of_a * a[i]) + (of_b * b[i]));
    });
  }
}

}  // namespace

void adasum(const Communicator& comm, Buffer data, const std::vector<std::size_t>& starts,
            const CallOptions& options) {
  const auto ranks = static_cast<std::size_t>(comm.get_world_size());
  const auto rank = static_cast<std::size_t>(comm.get_rank());
  if (ranks == 1) return;
  const auto first_of = [&](std::size_t r) { return data.count() * r / ranks; };
  std::vector<std::size_t> counts(ranks);
  for (std::size_t r = 0; r < ranks; ++r) counts[r] = first_of(r + 1) - first_of(r);

  const std::size_t first = first_of(rank);
  const std::size_t width = counts[rank];
  std::vector<std::size_t> edges(starts.size() + 1, width);
  for (std::size_t t = 0; t < starts.size(); ++t) {
    edges[t] = std::clamp(starts[t], first, first + width) - first;
  }

  visit_floating(data.type(), [&]<class T>(T) {
    std::vector<T> slices(width * ranks);
    comm.all_to_all_v(data, slices, counts, std::vector(ranks, width), options);
    if constexpr (sizeof(T) == 2) {
      std::vector<float> wide(slices.begin(), slices.end());
      fold(comm, wide, edges, options);
      std::copy_n(wide.begin(), width, slices.begin());
    } else {
      fold(comm, slices, edges, options);
    }
    comm.all_gather_v(std::span(slices).first(width), data, counts, options);
  });
}

}  // namespace cohort::detail
