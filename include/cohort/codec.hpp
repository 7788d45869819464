// Serialisation for `broadcast_value` and `all_gather_value`, and for the arguments and results of
// spawned workers. Nothing here communicates.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <iterator>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <typeinfo>
#include <unordered_map>
#include <utility>
#include <variant>
#include <vector>

#include "cohort/buffer.hpp"
#include "cohort/error.hpp"

namespace cohort {

/// Specialise this to send a type of your own:
///
///     template <> struct cohort::Codec<Sample> {
///       static void encode(Encoder& out, const Sample& s) { out.put(s.name, s.values); }
///       static Sample decode(Decoder& in) {
///         return {in.get<std::string>(), in.get<std::vector<float>>()};
///       }
///     };
///
/// A trivially copyable type is sent as its bytes, so one that holds a pointer needs a codec too.
template <class T>
struct Codec;

/// A type with a `Codec`.
template <class T>
concept Encodable = requires { &Codec<T>::decode; };

/// Collects encoded values.
class Encoder {
 public:
  /// Appends raw bytes.
  void write(const void* data, std::size_t size) {
    if (size != 0) bytes_.append(static_cast<const char*>(data), size);
  }

  /// Appends each value through its codec.
  template <Encodable... T>
  void put(const T&... values) {
    (Codec<T>::encode(*this, values), ...);
  }

  /// Moves out the bytes that were appended.
  [[nodiscard]] std::string take() noexcept { return std::move(bytes_); }

 private:
  std::string bytes_;
};

/// Reads what an `Encoder` wrote. It borrows the bytes, and throws `Error` when they run out.
class Decoder {
 public:
  /// Starts at the first of `bytes`.
  explicit Decoder(std::string_view bytes) noexcept : rest_(bytes) {}

  /// Copies out the next `size` bytes.
  void read(void* data, std::size_t size) {
    require(size <= rest_.size());
    if (size != 0) std::memcpy(data, rest_.data(), size);
    rest_.remove_prefix(size);
  }

  /// Reads one value through its codec.
  template <Encodable T>
  [[nodiscard]] T get() {
    return Codec<T>::decode(*this);
  }

  /// Reads a number of items, stored as a `std::uint64_t`. Throws `Error` if fewer bytes remain
  /// than so many items of `item_size` bytes need. An `item_size` of 0 skips that check.
  [[nodiscard]] std::size_t get_count(std::size_t item_size) {
    std::uint64_t count = 0;
    read(&count, sizeof count);
    require(item_size == 0 || count <= rest_.size() / item_size);
    return count;
  }

  /// Throws `Error` unless every byte has been read.
  void finish() const { require(rest_.empty()); }

 private:
  static void require(bool holds) {
    if (!holds) throw Error("a value does not decode; do all ranks pass the same type?");
  }

  std::string_view rest_;
};

namespace detail {

// Whether T is known to hold an address, which means nothing in another process.
template <class T>
inline constexpr bool holds_address =
    std::is_pointer_v<T> || std::ranges::enable_borrowed_range<T> ||
    std::is_base_of_v<ConstBuffer, T> || std::is_same_v<T, Counts>;
template <class T>
inline constexpr bool holds_address<std::initializer_list<T>> = true;
template <class T>
inline constexpr bool holds_address<std::reference_wrapper<T>> = true;
template <class T>
inline constexpr bool holds_address<std::optional<T>> = holds_address<std::remove_const_t<T>>;
template <class T, std::size_t N>
inline constexpr bool holds_address<std::array<T, N>> = holds_address<std::remove_const_t<T>>;
template <class A, class B>
inline constexpr bool holds_address<std::pair<A, B>> =
    holds_address<std::remove_const_t<A>> || holds_address<std::remove_const_t<B>>;
template <class... T>
inline constexpr bool holds_address<std::variant<T...>> =
    (holds_address<std::remove_const_t<T>> || ...);

template <class T>
concept SentAsBytes = std::is_trivially_copyable_v<T> && !std::is_array_v<T> && !holds_address<T>;

// The name by which the ranks compare a value's type. It is the mangled name, which all compilers
// spell alike.
template <class T>
const char* type_name() noexcept {
#ifdef __cpp_rtti
  return typeid(T).name();
#else
  return "";
#endif
}

// The type in which a value is received: T itself, except that borrowed text becomes a string.
template <class T>
using Owned =
    std::conditional_t<std::is_same_v<std::decay_t<const T>, const char*> ||
                           std::is_same_v<T, char*> || std::is_same_v<T, std::string_view>,
                       std::string, T>;

template <Encodable T>
std::string encode(const T& value) {
  Encoder out;
  out.put(value);
  return out.take();
}

template <Encodable T>
T decode(std::string_view bytes) {
  Decoder in(bytes);
  T value = in.get<T>();
  in.finish();
  return value;
}

template <Encodable T>
std::vector<T> decode_each(const std::vector<std::string>& encoded) {
  std::vector<T> values;
  values.reserve(encoded.size());
  for (const std::string& bytes : encoded) values.push_back(decode<T>(bytes));
  return values;
}

template <class Sequence>
struct SequenceCodec {
  using Item = typename Sequence::value_type;
  static constexpr bool in_bulk =
      std::is_arithmetic_v<Item> && std::contiguous_iterator<typename Sequence::iterator>;

  static void encode(Encoder& out, const Sequence& items) {
    const std::uint64_t count = items.size();
    out.write(&count, sizeof count);
    if constexpr (in_bulk) {
      out.write(items.data(), items.size() * sizeof(Item));
    } else {
      for (const auto& item : items) Codec<Item>::encode(out, item);
    }
  }

  static Sequence decode(Decoder& in) {
    Sequence items;
    if constexpr (in_bulk) {
      items.resize(in.get_count(sizeof(Item)));
      in.read(items.data(), items.size() * sizeof(Item));
    } else {
      for (auto n = in.get_count(0); n != 0; --n) items.insert(items.end(), in.get<Item>());
    }
    return items;
  }
};

}  // namespace detail

// These are the built-in codecs. A container uses its items' codecs even if it is trivially
// copyable, since the application may have specialised them.

template <detail::SentAsBytes T>
struct Codec<T> {
  static void encode(Encoder& out, const T& value) { out.write(&value, sizeof value); }
  static T decode(Decoder& in) {
    std::array<std::byte, sizeof(T)> bytes{};
    in.read(bytes.data(), bytes.size());
    if constexpr (std::is_same_v<T, bool>) {
      return bytes[0] != std::byte{0};
    } else {
      return std::bit_cast<T>(bytes);
    }
  }
};

template <>
struct Codec<std::string> : detail::SequenceCodec<std::string> {};

template <Encodable T>
struct Codec<std::vector<T>> : detail::SequenceCodec<std::vector<T>> {};

template <Encodable Key, Encodable T>
struct Codec<std::map<Key, T>> : detail::SequenceCodec<std::map<Key, T>> {};

template <Encodable Key, Encodable T>
struct Codec<std::unordered_map<Key, T>> : detail::SequenceCodec<std::unordered_map<Key, T>> {};

template <Encodable T>
struct Codec<std::set<T>> : detail::SequenceCodec<std::set<T>> {};

template <Encodable T, std::size_t N>
struct Codec<std::array<T, N>> {
  static void encode(Encoder& out, const std::array<T, N>& items) {
    for (const T& item : items) out.put(item);
  }
  static std::array<T, N> decode(Decoder& in) {
    if constexpr (std::is_default_constructible_v<T>) {
      std::array<T, N> items{};
      for (T& item : items) item = in.get<T>();
      return items;
    } else {
      return [&]<std::size_t... I>(std::index_sequence<I...>) {
        return std::array<T, N>{(static_cast<void>(I), in.get<T>())...};
      }(std::make_index_sequence<N>());
    }
  }
};

template <>
struct Codec<std::filesystem::path> {
  static void encode(Encoder& out, const std::filesystem::path& path) { out.put(path.native()); }
  static std::filesystem::path decode(Decoder& in) { return in.get<std::string>(); }
};

template <class A, Encodable B>
  requires Encodable<std::remove_const_t<A>>
struct Codec<std::pair<A, B>> {
  static void encode(Encoder& out, const std::pair<A, B>& pair) {
    out.put(pair.first, pair.second);
  }
  static std::pair<A, B> decode(Decoder& in) {
    return {in.get<std::remove_const_t<A>>(), in.get<B>()};
  }
};

template <Encodable... T>
struct Codec<std::tuple<T...>> {
  static void encode(Encoder& out, const std::tuple<T...>& tuple) {
    std::apply([&](const T&... items) { out.put(items...); }, tuple);
  }
  static std::tuple<T...> decode(Decoder& in) { return std::tuple<T...>{in.get<T>()...}; }
};

template <Encodable T>
struct Codec<std::optional<T>> {
  static void encode(Encoder& out, const std::optional<T>& value) {
    out.put(value.has_value());
    if (value) out.put(*value);
  }
  static std::optional<T> decode(Decoder& in) {
    return in.get<bool>() ? std::optional<T>(in.get<T>()) : std::nullopt;
  }
};

}  // namespace cohort
