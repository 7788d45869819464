// Element-wise arithmetic on host memory, with the widest SIMD that this CPU has.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "cohort/buffer.hpp"

namespace cohort::detail {

/// The kernels for one instruction set. All sets give the same bits.
struct Kernels {
  const char* name;

  /// Combines the inputs in order, and writes the result to every output. An output may be one of
  /// the inputs. The 16-bit floating-point types accumulate in float. Takes no bool or byte.
  void (*reduce)(std::span<void* const> outputs, std::span<const void* const> inputs,
                 std::size_t count, DataType type, Op op);

  /// Divides in place. Integers are truncated toward zero.
  void (*divide)(Buffer data, int divisor);

  /// `out = in * factor`, for floating-point types. They may be the same memory.
  void (*scale)(ConstBuffer in, Buffer out, double factor);

  /// From float16 to float32, or back.
  void (*convert)(ConstBuffer in, Buffer out);
};

/// The sets that this CPU can run, best first.
std::vector<Kernels> runnable_kernels();

/// The best set.
inline const Kernels& kernels() {
  static const Kernels best = runnable_kernels().front();
  return best;
}

}  // namespace cohort::detail
