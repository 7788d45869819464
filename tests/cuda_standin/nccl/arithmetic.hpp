// NCCL's arithmetic, as its source has it: every step rounds to the element type, an average of
// floating-point numbers multiplies first, and min and max drop a NaN.
#pragma once

#include <cmath>
#include <cstring>
#include <optional>
#include <vector>

#include "cohort/half.hpp"
#include "cuda_standin/nccl/comm.hpp"

namespace standin {

/// Calls `fn` with a value of the C++ type.
template <class Fn>
auto with_type(ncclDataType_t type, const Fn& fn) {
  switch (type) {
    case ncclInt8:
      return fn(std::int8_t{});
    case ncclUint8:
      return fn(std::uint8_t{});
    case ncclInt32:
      return fn(std::int32_t{});
    case ncclUint32:
      return fn(std::uint32_t{});
    case ncclInt64:
      return fn(std::int64_t{});
    case ncclUint64:
      return fn(std::uint64_t{});
    case ncclFloat16:
      return fn(cohort::float16{});
    case ncclBfloat16:
      return fn(cohort::bfloat16{});
    case ncclFloat32:
      return fn(float{});
    default:
      return fn(double{});
  }
}

template <class T>
T combine(T a, T b, ncclRedOp_t op) {
  if constexpr (std::is_integral_v<T>) {
    if (op == ncclMin || op == ncclMax) return (a < b) == (op == ncclMin) ? a : b;
    const auto wide = [](T value) { return static_cast<std::uint64_t>(+value); };
    return static_cast<T>(op == ncclProd ? wide(a) * wide(b) : wide(a) + wide(b));
  } else {
    if (op == ncclMin) return T(std::fmin(+a, +b));
    if (op == ncclMax) return T(std::fmax(+a, +b));
    return T(op == ncclProd ? a * b : a + b);
  }
}

/// Reduces `ranks` blocks of `count` elements, which lie one after another, into the first.
template <class T>
void reduce_blocks(T* data, std::size_t count, int ranks, ncclRedOp_t op,
                   std::optional<double> scale) {
  if constexpr (!std::is_integral_v<T>) {
    using Wide = decltype(+T{});
    if (op == ncclAvg) scale = 1.0 / ranks;
    const T factor(static_cast<Wide>(scale.value_or(1)));
    for (std::size_t i = 0; scale && i < count * ranks; ++i) data[i] = T(data[i] * factor);
  }
  for (int rank = 1; rank < ranks; ++rank) {
    for (std::size_t i = 0; i < count; ++i)
      data[i] = combine(data[i], data[(rank * count) + i], op);
  }
  if constexpr (std::is_integral_v<T>) {
    for (std::size_t i = 0; op == ncclAvg && i < count; ++i) data[i] /= static_cast<T>(ranks);
  }
}

}  // namespace standin
