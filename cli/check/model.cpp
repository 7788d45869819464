#include "check/model.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

namespace cohort::check {
namespace {

// Elements travel here as the low bits of a 64-bit word.
using Bits = std::uint64_t;
static_assert(std::endian::native == std::endian::little);

constexpr std::size_t period = 509;
constexpr double infinity = std::numeric_limits<double>::infinity();
constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();

struct Format {
  int digits;
  double largest;
  double smallest;
};

Format format_of(DataType type) {
  if (type == DataType::float16) return {11, 65504, 0x1p-24};
  if (type == DataType::bfloat16) return {8, 0x1.FEp127, 0x1p-133};
  if (type == DataType::float32) return {24, 0x1.FFFFFEp127, 0x1p-149};
  return {53, std::numeric_limits<double>::max(), std::numeric_limits<double>::denorm_min()};
}

Bits to_bits(DataType type, double value) {
  if (type == DataType::float64) return std::bit_cast<Bits>(value);
  const auto single = static_cast<float>(value);
  if (type == DataType::float32) return std::bit_cast<std::uint32_t>(single);
  return type == DataType::float16 ? float16(single).bits : bfloat16(single).bits;
}

double to_double(DataType type, Bits bits) {
  if (type == DataType::float64) return std::bit_cast<double>(bits);
  if (type == DataType::float32) return std::bit_cast<float>(static_cast<std::uint32_t>(bits));
  const auto half = static_cast<std::uint16_t>(bits);
  return type == DataType::float16 ? float{std::bit_cast<float16>(half)}
                                   : float{std::bit_cast<bfloat16>(half)};
}

bool is_signed(DataType type) {
  return type == DataType::int8 || type == DataType::int16 || type == DataType::int32 ||
         type == DataType::int64;
}

Bits all_ones(DataType type) { return ~Bits{0} >> (64 - (8 * size_of(type))); }

std::int64_t to_signed(DataType type, Bits bits) {
  const std::size_t spare = 64 - (8 * size_of(type));
  return static_cast<std::int64_t>(bits << spare) >> spare;
}

Bits load(DataType type, const std::byte* elements, std::size_t index) {
  Bits bits = 0;
  std::memcpy(&bits, elements + (index * size_of(type)), size_of(type));
  return bits;
}

std::string show(DataType type, Bits bits) {
  if (is_floating(type)) return fmt::format("{} ({:#x})", to_double(type, bits), bits);
  return is_signed(type) ? std::to_string(to_signed(type, bits)) : std::to_string(bits);
}

Bits integer_input(DataType type, Op op, Bits noise, Bits column) {
  if (type == DataType::boolean) {
    // Random truth values alone would make AND false and OR true nearly everywhere.
    return column % 4 < 2 ? column % 4 : noise >> 63U;
  }
  const Bits ones = all_ones(type);
  if (column % 4 == 0) {
    const std::array<Bits, 5> extremes{ones, ones >> 1U, (ones >> 1U) + 1, 0, 1};
    return extremes.at(noise % extremes.size());
  }
  return (op == Op::product ? noise | 1U : noise) & ones;
}

// `place` is the rank's distance from the one that this element singles out.
std::optional<double> special_input(const Case& call, std::size_t kind, Bits place) {
  const Op op = call.reduction.op;
  const Format format = format_of(call.type);
  const std::array alone{not_a_number, -not_a_number, infinity, -infinity};
  if (kind < alone.size() && place == 0) return alone.at(kind);
  if (kind == 4 && place < 2) return place == 0 ? infinity : -infinity;
  if (kind == 5) return place == 0 ? -0.0 : 0.0;
  if (kind == 6) return place == 0 ? 0.0 : -0.0;
  if (kind == 7 && op == Op::avg && call.type == DataType::float16) return 60000;
  if (op == Op::avg || op == Op::product) return std::nullopt;
  if (kind == 7) return place == 0 ? format.largest : 0;
  if (kind == 8) return place < 8 ? format.smallest * static_cast<double>(place + 1) : 0;
  return std::nullopt;
}

double floating_input(const Case& call, std::size_t index, Bits noise, Bits place) {
  if (call.values == Values::special) {
    if (const auto special = special_input(call, (index + call.seed) % 11, place)) return *special;
  }
  if (call.values == Values::rounded) return std::ldexp(static_cast<double>(noise >> 11U), -52) - 1;
  const Op op = call.reduction.op;
  if (op == Op::product) {
    constexpr std::array factors{-1.0, 2.0, -2.0, 0.5, 3.0};
    return place < 4 ? factors.at(noise % factors.size()) : 1;
  }
  // Eight whole numbers of this size add up exactly in any order.
  if (place >= 8 && (op == Op::sum || op == Op::avg)) return 0;
  const Bits limit = Bits{1} << (format_of(call.type).digits - 4);
  return static_cast<double>(noise % (2 * limit)) - static_cast<double>(limit);
}

Bits input_bits(const Case& call, int ranks, int rank, std::size_t index) {
  index %= period;
  const Bits noise = mix(call.seed, rank + 1, index);
  const Bits column = mix(call.seed, 0, index);
  if (!is_reduction(call.operation)) {
    return noise & (call.type == DataType::boolean ? 1 : all_ones(call.type));
  }
  if (!is_floating(call.type)) return integer_input(call.type, call.reduction.op, noise, column);
  return to_bits(call.type, floating_input(call, index, noise, ((column >> 8U) + rank) % ranks));
}

Bits combine(DataType type, Op op, Bits a, Bits b) {
  if (op == Op::bit_xor) return a ^ b;
  if (type == DataType::boolean) {
    return op == Op::sum || op == Op::max || op == Op::bit_or ? a | b : a & b;
  }
  if (op == Op::bit_and) return a & b;
  if (op == Op::bit_or) return a | b;
  if (op == Op::sum || op == Op::avg) return (a + b) & all_ones(type);
  if (op == Op::product) return (a * b) & all_ones(type);
  const bool less = is_signed(type) ? to_signed(type, a) < to_signed(type, b) : a < b;
  return less == (op == Op::min) ? a : b;
}

double combine(Op op, double a, double b) {
  if (op == Op::sum || op == Op::avg) return a + b;
  if (op == Op::product) return a * b;
  if (std::isnan(a) || std::isnan(b)) return not_a_number;
  const bool less = a == b ? std::signbit(a) : a < b;
  return less == (op == Op::min) ? a : b;
}

Bits reduce_integers(const Case& call, int ranks, std::size_t index) {
  Bits total = input_bits(call, ranks, 0, index);
  for (int rank = 1; rank < ranks; ++rank) {
    total = combine(call.type, call.reduction.op, total, input_bits(call, ranks, rank, index));
  }
  if (call.reduction.op != Op::avg || call.type == DataType::boolean) return total;
  return is_signed(call.type) ? static_cast<Bits>(to_signed(call.type, total) / ranks)
                              : total / ranks;
}

struct Estimate {
  double value;
  double slack;
};

Estimate reduce_floats(const Case& call, int ranks, std::size_t index) {
  const auto [op, prescale, postscale] = call.reduction;
  double total = 0;
  double magnitude = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    const double value = prescale * to_double(call.type, input_bits(call, ranks, rank, index));
    total = rank == 0 ? value : combine(op, total, value);
    magnitude += std::abs(value);
  }
  if (op == Op::min || op == Op::max) return {postscale * total, -1};
  const int divisor = op == Op::avg ? ranks : 1;
  const double value = postscale * (total / divisor);
  const bool divides_exactly = divisor <= 8 && std::has_single_bit(static_cast<unsigned>(divisor));
  if (!std::isfinite(value) || (divides_exactly && call.values != Values::rounded)) {
    return {value, 0};
  }
  // One rounding per addition, and three for dividing first or last.
  const double error = std::ldexp(ranks + 2, -format_of(call.type).digits);
  return {value, error * std::abs(postscale) * magnitude / divisor};
}

}  // namespace

bool is_reduction(Operation operation) {
  return operation == Operation::all_reduce || operation == Operation::reduce ||
         operation == Operation::reduce_scatter || operation == Operation::reduce_scatter_v;
}

bool is_uneven(Operation operation) { return name_of(operation).ends_with("_v"); }

bool is_point_to_point(Operation operation) { return operation >= Operation::send; }

bool is_defined(DataType type, Op op) {
  return type != DataType::byte && !(is_floating(type) && op >= Op::bit_and);
}

std::string describe(const Case& call) {
  std::string text = fmt::format("{}{}{}", name_of(call.operation), call.list != 0 ? "_list" : "",
                                 call.async ? "_async" : "");
  if (call.operation == Operation::barrier) return text;
  text += fmt::format(" of {}{} {}", is_uneven(call.operation) || call.list != 0 ? "about " : "",
                      call.count, name_of(call.type));
  if (is_reduction(call.operation)) {
    const auto [op, prescale, postscale] = call.reduction;
    text += fmt::format(" ({})", name_of(op));
    if (prescale != 1 || postscale != 1) {
      text += fmt::format(", scaled by {} and {}", prescale, postscale);
    }
  }
  if (call.root != 0) {
    text += fmt::format(", {} {}", call.operation == Operation::send_recv ? "distance" : "root",
                        call.root);
  }
  constexpr std::array forms{"", ", in place", ", in place on odd ranks"};
  constexpr std::array memories{"", ", allocated", ", allocated on even ranks",
                                ", allocated input"};
  return text + forms.at(static_cast<std::size_t>(call.form)) +
         memories.at(static_cast<std::size_t>(call.allocated));
}

std::uint64_t mix(std::uint64_t a, std::uint64_t b, std::uint64_t c) {
  Bits state = 0;
  for (const Bits word : {a, b, c}) {
    state = (state + word + 1) * 0x9E3779B97F4A7C15U;
    state = (state ^ (state >> 32U)) * 0xD6E8FEB86659FD93U;
    state ^= state >> 29U;
  }
  return state;
}

Sequence Sequence::input(const Case& call, int ranks, int rank, std::size_t first,
                         std::size_t count) {
  Sequence sequence(call.type);
  for (std::size_t i = 0; i < std::min(count, period); ++i) {
    sequence.append(input_bits(call, ranks, rank, first + i));
  }
  return sequence;
}

Sequence Sequence::reduced(const Case& call, int ranks, std::size_t first, std::size_t count) {
  Sequence sequence(call.type);
  for (std::size_t i = 0; i < std::min(count, period); ++i) {
    if (is_floating(call.type)) {
      const Estimate estimate = reduce_floats(call, ranks, first + i);
      sequence.append(to_bits(call.type, estimate.value));
      sequence.slack_.push_back(estimate.slack);
    } else {
      sequence.append(reduce_integers(call, ranks, first + i));
    }
  }
  return sequence;
}

void Sequence::append(std::uint64_t bits) {
  for (std::size_t i = 0; i < size_of(type_); ++i) {
    period_.push_back(static_cast<std::byte>(bits >> (8 * i)));
  }
}

void Sequence::write(std::byte* to, std::size_t count) const {
  const std::size_t size = count * size_of(type_);
  for (std::size_t at = 0; at < size; at += period_.size()) {
    std::memcpy(to + at, period_.data(), std::min(period_.size(), size - at));
  }
}

bool Sequence::accepts(std::size_t index, std::uint64_t bits) const {
  const Bits wanted = load(type_, period_.data(), index);
  if (bits == wanted) return true;
  if (slack_.empty()) return false;
  const double actual = to_double(type_, bits);
  const double expected = to_double(type_, wanted);
  if (std::isnan(expected)) return std::isnan(actual);
  return std::abs(actual - expected) <= slack_[index];
}

std::optional<Sequence::Difference> Sequence::compare(const std::byte* actual,
                                                      std::size_t count) const {
  const std::size_t width = size_of(type_);
  const std::byte* accepted = period_.data();
  for (std::size_t first = 0; first < count; first += period) {
    const std::byte* stretch = actual + (first * width);
    const std::size_t length = std::min(period, count - first);
    if (std::memcmp(stretch, accepted, length * width) == 0) continue;
    for (std::size_t i = 0; i < length; ++i) {
      const Bits bits = load(type_, stretch, i);
      if (!accepts(i, bits)) {
        return Difference{first + i, show(type_, bits),
                          show(type_, load(type_, period_.data(), i))};
      }
    }
    // What rounded one way here will mostly round the same way in the next stretch.
    accepted = stretch;
  }
  return std::nullopt;
}

}  // namespace cohort::check
