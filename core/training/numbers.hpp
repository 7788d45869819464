// From a DataType at run time to its C++ type.
#pragma once

#include <cstdint>
#include <span>

#include "cohort/buffer.hpp"

namespace cohort::detail {

/// Calls `fn(T{})` with the C++ type of a floating-point `type`.
template <class Fn>
void visit_floating(DataType type, const Fn& fn) {
  if (type == DataType::float16) return fn(float16{});
  if (type == DataType::bfloat16) return fn(bfloat16{});
  if (type == DataType::float32) return fn(float{});
  fn(double{});
}

/// The same for every type that can be reduced.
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

}  // namespace cohort::detail
