#include "training/gradient_math.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "kernels/kernels.hpp"

namespace cohort::detail {
namespace {

// Calls `fn(T{})` with the C++ type of a floating-point `type`.
template <class Fn>
void visit_floating(DataType type, const Fn& fn) {
  if (type == DataType::float16) return fn(float16{});
  if (type == DataType::bfloat16) return fn(bfloat16{});
  if (type == DataType::float32) return fn(float{});
  fn(double{});
}

// The same for every type that can be reduced.
template <class Fn>
void visit_number(DataType type, const Fn& fn) {
  if (type == DataType::boolean) return fn(bool{});
  if (type == DataType::int8) return fn(std::int8_t{});
  if (type == DataType::uint8) return fn(std::uint8_t{});
  if (type == DataType::int16) return fn(std::int16_t{});
  if (type == DataType::uint16) return fn(std::uint16_t{});
  if (type == DataType::int32) return fn(std::int32_t{});
  if (type == DataType::uint32) return fn(std::uint32_t{});
  if (type == DataType::int64) return fn(std::int64_t{});
  if (type == DataType::uint64) return fn(std::uint64_t{});
  visit_floating(type, fn);
}

template <class T>
std::span<T> elements(Buffer buffer) {
  return {static_cast<T*>(buffer.data()), buffer.count()};
}

template <class T>
T identity_of(Op op) {
  if (op == Op::product) return T(1);
  if constexpr (std::is_integral_v<T>) {
    if (op == Op::min) return std::numeric_limits<T>::max();
    if (op == Op::max) return std::numeric_limits<T>::min();
    if (op == Op::bit_and) return static_cast<T>(-1);
  } else {
    if (op == Op::min) return std::numeric_limits<float>::infinity();
    if (op == Op::max) return -std::numeric_limits<float>::infinity();
  }
  return T(0);
}

// Calls `step(in, chunk, out)` on matching slices of both buffers. `chunk` is float32 scratch space
// that stays in the first-level cache.
template <class Step>
void in_chunks(Buffer in, Buffer out, const Step& step) {
  std::array<float, 4096> chunk{};
  for (std::size_t first = 0; first < in.count(); first += chunk.size()) {
    const std::size_t count = std::min(chunk.size(), in.count() - first);
    step(in.slice(first, count), std::span(chunk).first(count), out.slice(first, count));
  }
}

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

void fill_with_identity(Buffer data, Op op) {
  visit_number(data.type(),
               [&]<class T>(T) { std::ranges::fill(elements<T>(data), identity_of<T>(op)); });
}

void compress(Buffer in, Buffer out, double scale) {
  in_chunks(in, out, [scale](Buffer wide, std::span<float> chunk, Buffer narrow) {
    if (wide.type() == DataType::float32) {
      kernels().scale(wide, chunk, scale);
    } else {
      std::ranges::transform(elements<double>(wide), chunk.begin(),
                             [scale](double value) { return static_cast<float>(value * scale); });
    }
    if (narrow.type() == DataType::float16) return kernels().convert(chunk, narrow);
    std::ranges::copy(chunk, elements<bfloat16>(narrow).data());
  });
}

void expand(Buffer in, Buffer out) {
  in_chunks(in, out, [](Buffer narrow, std::span<float> chunk, Buffer wide) {
    if (wide.type() == DataType::float32) chunk = elements<float>(wide);
    if (narrow.type() == DataType::float16) {
      kernels().convert(narrow, chunk);
    } else {
      std::copy_n(elements<bfloat16>(narrow).data(), chunk.size(), chunk.begin());
    }
    if (wide.type() == DataType::float64) std::ranges::copy(chunk, elements<double>(wide).data());
  });
}

// Each rank takes one slice of every rank's data and folds the whole tree for that slice, so the
// data crosses twice, as in an all_reduce, and only dot products travel in between.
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
