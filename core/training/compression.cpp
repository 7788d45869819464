#include "training/compression.hpp"

#include <algorithm>
#include <array>

#include "kernels/kernels.hpp"
#include "training/numbers.hpp"

namespace cohort::detail {
namespace {

// Values pass through float32 in pieces that stay in the first-level cache.
template <class Step>
void in_pieces(std::size_t count, const Step& step) {
  std::array<float, 4096> piece{};
  for (std::size_t first = 0; first < count; first += piece.size()) {
    step(first, std::span(piece).first(std::min(piece.size(), count - first)));
  }
}

template <class T>
const T* at(ConstBuffer buffer, std::size_t first) {
  return static_cast<const T*>(buffer.data()) + first;
}

}  // namespace

void compress(ConstBuffer in, Buffer out, double scale) {
  in_pieces(in.count(), [&](std::size_t first, std::span<float> piece) {
    if (in.type() == DataType::float32) {
      kernels().scale(in.slice(first, piece.size()), piece, scale);
    } else {
      std::ranges::transform(std::span(at<double>(in, first), piece.size()), piece.begin(),
                             [scale](double value) { return static_cast<float>(value * scale); });
    }
    if (out.type() == DataType::float16) {
      kernels().convert(piece, out.slice(first, piece.size()));
    } else {
      std::ranges::copy(piece, elements<bfloat16>(out).data() + first);
    }
  });
}

void expand(ConstBuffer in, Buffer out) {
  in_pieces(in.count(), [&](std::size_t first, std::span<float> piece) {
    if (out.type() == DataType::float32) piece = elements<float>(out.slice(first, piece.size()));
    if (in.type() == DataType::float16) {
      kernels().convert(in.slice(first, piece.size()), piece);
    } else {
      std::copy_n(at<bfloat16>(in, first), piece.size(), piece.begin());
    }
    if (out.type() == DataType::float64) {
      std::ranges::copy(piece, elements<double>(out).data() + first);
    }
  });
}

}  // namespace cohort::detail
