// The types that every call uses: element types, operators, devices and per-call options.
#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <type_traits>

#include "cohort/constants.h"
#include "cohort/half.hpp"

namespace cohort {

/// The type of a buffer's elements. `byte` can be moved but not reduced.
enum class DataType : std::uint8_t {
  byte = COHORT_BYTE,
  boolean = COHORT_BOOL,
  int8 = COHORT_INT8,
  uint8 = COHORT_UINT8,
  int16 = COHORT_INT16,
  uint16 = COHORT_UINT16,
  int32 = COHORT_INT32,
  uint32 = COHORT_UINT32,
  int64 = COHORT_INT64,
  uint64 = COHORT_UINT64,
  float16 = COHORT_FLOAT16,
  bfloat16 = COHORT_BFLOAT16,
  float32 = COHORT_FLOAT32,
  float64 = COHORT_FLOAT64,
};

/// A reduction operator. The bitwise ones are refused for floating-point types.
enum class Op : std::uint8_t {
  sum = COHORT_SUM,
  avg = COHORT_AVG,
  product = COHORT_PRODUCT,
  min = COHORT_MIN,
  max = COHORT_MAX,
  bit_and = COHORT_BIT_AND,
  bit_or = COHORT_BIT_OR,
  bit_xor = COHORT_BIT_XOR,
};

/// An operation, for `Communicator::support`.
enum class Operation : std::uint8_t {
  barrier = COHORT_BARRIER,
  all_reduce = COHORT_ALL_REDUCE,
  all_gather = COHORT_ALL_GATHER,
  broadcast = COHORT_BROADCAST,
  reduce = COHORT_REDUCE,
  gather = COHORT_GATHER,
  scatter = COHORT_SCATTER,
  reduce_scatter = COHORT_REDUCE_SCATTER,
  all_to_all = COHORT_ALL_TO_ALL,
  all_gather_v = COHORT_ALL_GATHER_V,
  gather_v = COHORT_GATHER_V,
  scatter_v = COHORT_SCATTER_V,
  reduce_scatter_v = COHORT_REDUCE_SCATTER_V,
  all_to_all_v = COHORT_ALL_TO_ALL_V,
  send = COHORT_SEND,
  recv = COHORT_RECV,
  send_recv = COHORT_SEND_RECV,
};

/// Whether the backend implements an operation, core derives it from other operations, or neither
/// is possible.
enum class Support : std::uint8_t { native, derived, unsupported };

/// An operator with optional scaling: `postscale * op(prescale * x)`. An `Op` converts to it.
/// Scaling needs a floating-point type.
struct Reduction {
  Op op;
  double prescale;   ///< Multiplies each rank's elements.
  double postscale;  ///< Multiplies the result.

  /// As in `all_reduce(data, {Op::sum, 0.5, 2})`.
  constexpr Reduction(Op reduce_with = Op::sum, double before = 1, double after = 1) noexcept
      : op(reduce_with), prescale(before), postscale(after) {}
};

/// The host, or one GPU or other accelerator.
struct Device {
  /// The kind of memory that the device has. A backend with its own accelerator has a further
  /// value, which is in what `device()` returns.
  enum class Kind : std::uint8_t { cpu = COHORT_MEMORY_HOST, cuda = COHORT_MEMORY_CUDA };

  Kind kind = Kind::cpu;
  int index = 0;  ///< The ordinal among the devices of its kind.

  /// The GPU with this ordinal.
  static constexpr Device cuda(int ordinal) noexcept { return {Kind::cuda, ordinal}; }
  friend constexpr bool operator==(Device, Device) = default;
};

/// The source for `Communicator::recv_tagged` that matches every other rank.
inline constexpr int any_source = -1;

/// A length of time. Every `std::chrono` duration converts to it.
using Seconds = std::chrono::duration<double>;

namespace detail {
// nvcc 13.0 crashes on these built-ins in a member's initialiser, but not in a default argument.
constexpr const char* calling_file(const char* file = __builtin_FILE()) noexcept { return file; }
constexpr int calling_line(int line = __builtin_LINE()) noexcept { return line; }
}  // namespace detail

/// The last argument of every operation.
struct CallOptions {
  void* stream = nullptr;            ///< Orders a call on device buffers: a `cudaStream_t`, say.
  std::optional<Seconds> timeout{};  ///< Replaces `Options::timeout` for this call.
  /// The call site, which errors show. The string must live until the job has ended.
  const char* file = detail::calling_file();
  int line = detail::calling_line();  ///< The call site's line.

  /// Do not set this. It tells a later library, which may have more fields, which of them this
  /// program knows.
  std::uint32_t size = sizeof(CallOptions);
};

/// A C++ type that buffers can hold.
template <class T>
concept Element = (std::is_integral_v<T> && sizeof(T) <= 8) || std::is_same_v<T, std::byte> ||
                  std::is_same_v<T, float16> || std::is_same_v<T, bfloat16> ||
                  std::is_same_v<T, float> || std::is_same_v<T, double>;

/// The `DataType` of a C++ type.
template <Element T>
inline constexpr DataType data_type_of = [] {
  if constexpr (std::is_same_v<T, std::byte>) {
    return DataType::byte;
  } else if constexpr (std::is_same_v<T, bool>) {
    return DataType::boolean;
  } else if constexpr (std::is_integral_v<T>) {
    return static_cast<DataType>(COHORT_INT8 + (2 * std::countr_zero(sizeof(T))) +
                                 (std::is_signed_v<T> ? 0 : 1));
  } else if constexpr (sizeof(T) == 2) {
    return std::is_same_v<T, float16> ? DataType::float16 : DataType::bfloat16;
  } else {
    return std::is_same_v<T, float> ? DataType::float32 : DataType::float64;
  }
}();

/// Bytes per element.
constexpr std::size_t size_of(DataType type) noexcept {
  // Hexadecimal digit n, counted from the right, is the size of the type whose value is n.
  constexpr std::uint64_t one_digit_each = 0x84'22'88'44'22'11'11;
  return (one_digit_each >> (4U * (static_cast<unsigned>(type) & 15U))) & 15U;
}

/// Whether this is one of the four floating-point types.
constexpr bool is_floating(DataType type) noexcept {
  return type >= DataType::float16 && type <= DataType::float64;
}

/// The name that messages use, such as "float32".
constexpr std::string_view name_of(DataType type) {
  constexpr std::array names{"byte",    "bool",     "int8",    "uint8",  "int16",
                             "uint16",  "int32",    "uint32",  "int64",  "uint64",
                             "float16", "bfloat16", "float32", "float64"};
  return names.at(static_cast<std::size_t>(type));
}

/// The name that messages use, such as "sum".
constexpr std::string_view name_of(Op op) {
  constexpr std::array names{"sum", "avg", "product", "min", "max", "bit_and", "bit_or", "bit_xor"};
  return names.at(static_cast<std::size_t>(op));
}

/// The name that messages use, such as "all_reduce".
constexpr std::string_view name_of(Operation operation) {
  constexpr std::array names{
      "barrier",          "all_reduce",     "all_gather", "broadcast",    "reduce",   "gather",
      "scatter",          "reduce_scatter", "all_to_all", "all_gather_v", "gather_v", "scatter_v",
      "reduce_scatter_v", "all_to_all_v",   "send",       "recv",         "send_recv"};
  return names.at(static_cast<std::size_t>(operation));
}

/// "native", "derived" or "unsupported".
constexpr std::string_view name_of(Support support) {
  constexpr std::array names{"native", "derived", "unsupported"};
  return names.at(static_cast<std::size_t>(support));
}

}  // namespace cohort
