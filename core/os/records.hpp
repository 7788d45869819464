// Turns plain structs into the bodies of messages, and back. A record lists its fields once:
//
//     struct Reply {
//       std::uint64_t request = 0;
//       std::string value;
//       auto fields() { return std::tie(request, value); }
//     };
//
// A field is a record, a vector or variant of records, or any type with a `Codec`. Fields are
// written in order, without names. A variant starts with one byte for its alternative: the
// alternative's `static constexpr char tag` if it has one, and otherwise its index.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <variant>
#include <vector>

#include "cohort/codec.hpp"
#include "cohort/error.hpp"

namespace cohort::detail {
namespace records {

template <class T>
inline constexpr bool is_record = requires(T& value) { value.fields(); };
template <class T>
inline constexpr bool is_variant = false;
template <class... T>
inline constexpr bool is_variant<std::variant<T...>> = true;
template <class T>
inline constexpr bool is_list = false;
template <class T>
inline constexpr bool is_list<std::vector<T>> = is_record<T> || is_variant<T>;

template <class T>
constexpr std::uint8_t tag_of(std::size_t index) {
  if constexpr (requires { T::tag; }) index = static_cast<std::uint8_t>(T::tag);
  return static_cast<std::uint8_t>(index);
}

template <class T>
void write(Encoder& out, const T& value) {
  if constexpr (is_record<T>) {
    // One `fields()` serves both directions. Nothing is changed through its references here.
    std::apply([&](const auto&... field) { (records::write(out, field), ...); },
               const_cast<T&>(value).fields());
  } else if constexpr (is_list<T>) {
    out.put(std::uint64_t{value.size()});
    for (const auto& item : value) records::write(out, item);
  } else if constexpr (is_variant<T>) {
    const auto write_tagged = [&]<class Alternative>(const Alternative& alternative) {
      out.put(tag_of<Alternative>(value.index()));
      records::write(out, alternative);
    };
    std::visit(write_tagged, value);
  } else {
    out.put(value);
  }
}

template <std::size_t Index = 0, class Variant>
void select_alternative(Variant& value, std::uint8_t tag) {
  if constexpr (Index == std::variant_size_v<Variant>) {
    throw Error("a message is of an unknown type");
  } else if (tag == tag_of<std::variant_alternative_t<Index, Variant>>(Index)) {
    value.template emplace<Index>();
  } else {
    select_alternative<Index + 1>(value, tag);
  }
}

template <class T>
void read(Decoder& in, T& value) {
  if constexpr (is_record<T>) {
    std::apply([&](auto&... field) { (records::read(in, field), ...); }, value.fields());
  } else if constexpr (is_list<T>) {
    value.clear();
    for (auto count = in.get_count(1); count != 0; --count) records::read(in, value.emplace_back());
  } else if constexpr (is_variant<T>) {
    select_alternative(value, in.get<std::uint8_t>());
    std::visit([&](auto& alternative) { records::read(in, alternative); }, value);
  } else {
    value = in.get<T>();
  }
}

}  // namespace records

/// `value` is a record, or anything else that can be a field.
template <class T>
std::string encode_record(const T& value) {
  Encoder out;
  records::write(out, value);
  return out.take();
}

/// Returns none unless the bytes are exactly one `T`.
template <class T>
std::optional<T> decode_record(std::string_view bytes) {
  try {
    Decoder in(bytes);
    T value{};
    records::read(in, value);
    in.finish();
    return value;
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace cohort::detail
