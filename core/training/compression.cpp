#include "training/compression.hpp"

#include <algorithm>
#include <array>

#include "kernels/kernels.hpp"
#include "training/numbers.hpp"

namespace cohort::detail {
namespace {

// Values pass through float32 in chunks that stay in the first-level cache.
template <class Step>
void in_chunks(std::size_t count, const Step& step) {
  std::array<float, 4096> chunk{};
  for (std::size_t first = 0; first < count; first += chunk.size()) {
    step(first, std::span(chunk).first(std::min(chunk.size(), count - first)));
  }
}

template <class T>
const T* at(ConstBuffer buffer, std::size_t first) {
  return static_cast<const T*>(buffer.data()) + first;
}

}  // namespace

void compress(ConstBuffer in, Buffer out, double scale) {
  in_chunks(in.count(), [&](std::size_t first, std::span<float> chunk) {
    if (in.type() == DataType::float32) {
      kernels().scale(in.slice(first, chunk.size()), chunk, scale);
    } else {
      std::ranges::transform(std::span(at<double>(in, first), chunk.size()), chunk.begin(),
                             [scale](double value) { return static_cast<float>(value * scale); });
    }
    if (out.type() == DataType::float16) {
      kernels().convert(chunk, out.slice(first, chunk.size()));
    } else {
      std::ranges::copy(chunk, elements<bfloat16>(out).data() + first);
    }
  });
}

void expand(ConstBuffer in, Buffer out) {
  in_chunks(in.count(), [&](std::size_t first, std::span<float> chunk) {
    if (out.type() == DataType::float32) chunk = elements<float>(out.slice(first, chunk.size()));
    if (in.type() == DataType::float16) {
      kernels().convert(in.slice(first, chunk.size()), chunk);
    } else {
      std::copy_n(at<bfloat16>(in, first), chunk.size(), chunk.begin());
    }
    if (out.type() == DataType::float64) {
      std::ranges::copy(chunk, elements<double>(out).data() + first);
    }
  });
}

}  // namespace cohort::detail
