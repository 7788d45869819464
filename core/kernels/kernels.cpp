// The arithmetic kernels. Highway, a SIMD library, compiles this file once for each instruction
// set.
//
// Only its headers are used, and the set is chosen at the end of this file: loading libhwy 1.0
// calibrates a timer, which adds 6 ms to the start of every process.
#include "kernels/kernels.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <limits>

#if defined(__x86_64__)
#define HWY_DISABLED_TARGETS ~(HWY_AVX3 | HWY_AVX2 | HWY_EMU128 | HWY_SCALAR)
#else
// The kernels keep vectors in arrays, which is impossible for those of SVE and RISC-V, since they
// have no fixed size. A CPU with SVE also has NEON.
#define HWY_DISABLED_TARGETS (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
#ifndef HWY_COMPILE_ONLY_STATIC
#define HWY_COMPILE_ONLY_STATIC
#endif
#endif

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/kernels.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace cohort::detail::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using Outputs = std::span<void* const>;
using Inputs = std::span<const void* const>;

// The type in which arithmetic on the floating-point type T is done.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Highway's own float16 emulation mishandles infinities and NaN.
constexpr bool converts_float16 = HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128;

template <class D, class T>
HWY_INLINE hn::Vec<D> load(D d, const T* from) {
  if constexpr (std::is_same_v<T, bfloat16>) {
    const auto bits = hn::LoadU(hn::Rebind<std::uint16_t, D>(), &from->bits);
    return hn::BitCast(d, hn::ShiftLeft<16>(hn::PromoteTo(hn::RebindToUnsigned<D>(), bits)));
  } else if constexpr (std::is_same_v<T, float16> && converts_float16) {
    const hn::Rebind<hwy::float16_t, D> narrow;
    return hn::PromoteTo(d, hn::LoadU(narrow, reinterpret_cast<const hwy::float16_t*>(from)));
  } else if constexpr (std::is_same_v<T, float16>) {
    std::array<float, hn::MaxLanes(D())> lanes{};
    std::copy_n(from, hn::Lanes(d), lanes.begin());
    return hn::LoadU(d, lanes.data());
  } else {
    return hn::LoadU(d, from);
  }
}

// Rounds floats to bfloat16, to nearest with ties to even, and leaves the result in the upper 16
// bits. The lower bits of a NaN here are 0, so rounding cannot turn it into a number.
template <class D>
HWY_INLINE auto round_to_upper_half(D /*d*/, hn::Vec<D> value) {
  const hn::RebindToUnsigned<D> wide;
  const auto bits = hn::BitCast(wide, value);
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(wide, 1));
  return hn::Add(hn::Add(bits, hn::Set(wide, 0x7FFF)), odd);
}

template <class D, class T>
HWY_INLINE void store(hn::Vec<D> value, D d, T* to) {
  if constexpr (std::is_same_v<T, bfloat16>) {
    const hn::Rebind<std::uint16_t, D> narrow;
    const auto rounded = hn::ShiftRight<16>(round_to_upper_half(d, value));
    hn::StoreU(hn::DemoteTo(narrow, hn::BitCast(hn::RebindToSigned<D>(), rounded)), narrow,
               &to->bits);
  } else if constexpr (std::is_same_v<T, float16> && converts_float16) {
    const hn::Rebind<hwy::float16_t, D> narrow;
    hn::StoreU(hn::DemoteTo(narrow, value), narrow, reinterpret_cast<hwy::float16_t*>(to));
  } else if constexpr (std::is_same_v<T, float16>) {
    std::array<float, hn::MaxLanes(D())> lanes{};
    hn::StoreU(value, d, lanes.data());
    std::copy_n(lanes.begin(), hn::Lanes(d), to);
  } else {
    hn::StoreU(value, d, to);
  }
}

// A run is several vectors that are loaded and stored together. Its lanes may come in any order
// that `store_run` undoes, so bfloat16 is split into the even and the odd elements, which takes no
// shuffle.
template <class T, std::size_t length>
constexpr bool in_pairs =
    std::is_same_v<T, bfloat16> && length % 2 == 0 && HWY_TARGET != HWY_SCALAR;

template <std::size_t length, class D, class T>
HWY_INLINE void load_run(D d, const T* from, hn::Vec<D> (&run)[length]) {
  for (std::size_t i = 0; i < length; ++i) {
    if constexpr (in_pairs<T, length>) {
      const hn::RebindToUnsigned<D> wide;
      const auto pairs = hn::BitCast(wide, hn::LoadU(hn::Repartition<std::uint16_t, D>(),
                                                     &from[i / 2 * 2 * hn::Lanes(d)].bits));
      run[i] = hn::BitCast(
          d, i % 2 == 0 ? hn::ShiftLeft<16>(pairs) : hn::And(pairs, hn::Set(wide, 0xFFFF0000U)));
    } else {
      run[i] = load(d, from + (i * hn::Lanes(d)));
    }
  }
}

template <std::size_t length, class D, class T>
HWY_INLINE void store_run(const hn::Vec<D> (&run)[length], D d, T* to) {
  for (std::size_t i = 0; i < length; i += in_pairs<T, length> ? 2 : 1) {
    if constexpr (in_pairs<T, length>) {
      const hn::Repartition<std::uint16_t, D> narrow;
      const auto even = hn::ShiftRight<16>(round_to_upper_half(d, run[i]));
      const auto pairs = hn::OrAnd(even, round_to_upper_half(d, run[i + 1]),
                                   hn::Set(hn::RebindToUnsigned<D>(), 0xFFFF0000U));
      hn::StoreU(hn::BitCast(narrow, pairs), narrow, &to[i * hn::Lanes(d)].bits);
    } else {
      store(run[i], d, to + (i * hn::Lanes(d)));
    }
  }
}

// In min and max a NaN wins and -0 is below +0, so the order of the operands never shows.
template <Op op, class D>
HWY_INLINE hn::Vec<D> combine(D d, hn::Vec<D> a, hn::Vec<D> b) {
  if constexpr (op == Op::sum) {
    return hn::Add(a, b);
  } else if constexpr (op == Op::product) {
    return hn::Mul(a, b);
  } else {
    const auto nan = hn::Set(d, std::numeric_limits<hn::TFromD<D>>::quiet_NaN());
    const auto tied = op == Op::min ? hn::Or(a, b) : hn::And(a, b);
    const auto unordered = hn::IfThenElse(hn::Eq(a, b), tied, nan);
    const auto otherwise = hn::IfThenElse(hn::Lt(b, a), op == Op::min ? b : a, unordered);
    return hn::IfThenElse(hn::Lt(a, b), op == Op::min ? a : b, otherwise);
  }
}

// Each result is multiplied by `factor` or divided by `divisor`; at most one of them is not 1.
struct Scaling {
  double factor = 1;
  double divisor = 1;

  static Scaling dividing_by(std::size_t n) {
    const auto divisor = static_cast<double>(n);
    return std::has_single_bit(n) ? Scaling{1 / divisor, 1} : Scaling{1, divisor};
  }
};

// Inputs are often in a distant core's cache, and the CPU's own prefetching does not run far enough
// ahead to hide that.
HWY_INLINE void prefetch(const void* data, std::size_t bytes) {
  for (std::size_t at = 0; at < bytes; at += 64)
    __builtin_prefetch(static_cast<const std::byte*>(data) + at);
}

// Works from `first` on in steps of `unroll` vectors, and returns where it stopped.
template <class T, Op op, std::size_t unroll, class D>
HWY_INLINE std::size_t reduce_vectors(D d, Outputs outputs, Inputs inputs, std::size_t first,
                                      std::size_t count, Scaling scaling) {
  constexpr std::size_t lanes = hn::MaxLanes(D());
  const auto factor = hn::Set(d, static_cast<Wide<T>>(scaling.factor));
  const auto divisor = hn::Set(d, static_cast<Wide<T>>(scaling.divisor));
  const bool multiplies = scaling.factor != 1;
  const bool divides = scaling.divisor != 1;
  // Many inputs keep enough reads in flight with a shorter lead.
  const std::size_t ahead = (inputs.size() <= 4 ? 4096 : 512) / sizeof(T);
  std::size_t i = first;
  for (; i + (unroll * lanes) <= count; i += unroll * lanes) {
    if (unroll > 1 && i + ahead < count) {
      for (const void* input : inputs)
        prefetch(static_cast<const T*>(input) + i + ahead, unroll * lanes * sizeof(T));
    }
    hn::Vec<D> sums[unroll];
    load_run(d, static_cast<const T*>(inputs[0]) + i, sums);
    for (const void* input : inputs.subspan(1)) {
      hn::Vec<D> next[unroll];
      load_run(d, static_cast<const T*>(input) + i, next);
      for (std::size_t u = 0; u < unroll; ++u) sums[u] = combine<op>(d, sums[u], next[u]);
    }
    if (multiplies) {
      for (auto& sum : sums) sum = hn::Mul(sum, factor);
    } else if (divides) {
      for (auto& sum : sums) sum = hn::Div(sum, divisor);
    }
    for (void* output : outputs) store_run(sums, d, static_cast<T*>(output) + i);
  }
  return i;
}

template <class T, Op op>
void reduce_as(Outputs outputs, Inputs inputs, std::size_t count, Scaling scaling) {
  const hn::ScalableTag<Wide<T>> whole;
  const hn::CappedTag<Wide<T>, 1> single;
  std::size_t done = 0;
  if (count >= hn::Lanes(whole)) {
    done = reduce_vectors<T, op, 4>(whole, outputs, inputs, done, count, scaling);
    done = reduce_vectors<T, op, 1>(whole, outputs, inputs, done, count, scaling);
  }
  reduce_vectors<T, op, 1>(single, outputs, inputs, done, count, scaling);
}

// By operator. An average is a sum with a `Scaling`.
template <class T>
constexpr std::array float_kernels{reduce_as<T, Op::sum>, reduce_as<T, Op::sum>,
                                   reduce_as<T, Op::product>, reduce_as<T, Op::min>,
                                   reduce_as<T, Op::max>};

void reduce_floats(Outputs outputs, Inputs inputs, std::size_t count, DataType type, Op op,
                   Scaling scaling) {
  static constexpr std::array table{float_kernels<float16>, float_kernels<bfloat16>,
                                    float_kernels<float>, float_kernels<double>};
  const auto& by_op = table.at(static_cast<std::size_t>(type) - COHORT_FLOAT16);
  by_op.at(static_cast<std::size_t>(op))(outputs, inputs, count, scaling);
}

// The integer loops are left to the compiler's vectoriser, since Highway 1.0 cannot multiply lanes
// of every width. `out` may be `a` or `b`.
using Pairwise = void (*)(void* out, const void* a, const void* b, std::size_t bytes);

template <class T, Op op>
void pairwise(void* out, const void* a, const void* b, std::size_t bytes) {
  for (std::size_t i = 0; i < bytes / sizeof(T); ++i) {
    const T x = static_cast<const T*>(a)[i];
    const T y = static_cast<const T*>(b)[i];
    T& result = static_cast<T*>(out)[i];
    if constexpr (op == Op::sum) result = static_cast<T>(x + y);
    if constexpr (op == Op::product) result = static_cast<T>(1U * x * y);
    if constexpr (op == Op::min) result = std::min(x, y);
    if constexpr (op == Op::max) result = std::max(x, y);
    if constexpr (op == Op::bit_and) result = x & y;
    if constexpr (op == Op::bit_or) result = x | y;
    if constexpr (op == Op::bit_xor) result = x ^ y;
  }
}

template <class T>
void divide_integers(void* data, std::size_t bytes, int divisor) {
  using Quotient = std::conditional_t<std::is_signed_v<T>, std::int64_t, std::uint64_t>;
  for (T& x : std::span(static_cast<T*>(data), bytes / sizeof(T))) {
    x = static_cast<T>(x / static_cast<Quotient>(divisor));
  }
}

struct IntegerKernels {
  std::array<Pairwise, 8> by_op;
  void (*divide)(void* data, std::size_t bytes, int divisor);
};

// Sums and products wrap, so they need only the width, and bitwise operators not even that.
template <class T, class U = std::make_unsigned_t<T>>
constexpr IntegerKernels integer_kernels{
    {pairwise<U, Op::sum>, pairwise<U, Op::sum>, pairwise<U, Op::product>, pairwise<T, Op::min>,
     pairwise<T, Op::max>, pairwise<std::uint8_t, Op::bit_and>, pairwise<std::uint8_t, Op::bit_or>,
     pairwise<std::uint8_t, Op::bit_xor>},
    divide_integers<T>};

const IntegerKernels& kernels_for(DataType type) {
  static constexpr std::array table{integer_kernels<std::int8_t>,  integer_kernels<std::uint8_t>,
                                    integer_kernels<std::int16_t>, integer_kernels<std::uint16_t>,
                                    integer_kernels<std::int32_t>, integer_kernels<std::uint32_t>,
                                    integer_kernels<std::int64_t>, integer_kernels<std::uint64_t>};
  return table.at(static_cast<std::size_t>(type) - COHORT_INT8);
}

void reduce_integers(Outputs outputs, Inputs inputs, std::size_t bytes, DataType type, Op op) {
  const IntegerKernels& integer = kernels_for(type);
  const Pairwise step = integer.by_op.at(static_cast<std::size_t>(op));
  alignas(64) std::array<std::byte, 4096> block;
  for (std::size_t at = 0; at < bytes; at += block.size()) {
    const std::size_t size = std::min(block.size(), bytes - at);
    std::memcpy(block.data(), static_cast<const std::byte*>(inputs[0]) + at, size);
    for (const void* input : inputs.subspan(1)) {
      step(block.data(), block.data(), static_cast<const std::byte*>(input) + at, size);
    }
    if (op == Op::avg) integer.divide(block.data(), size, static_cast<int>(inputs.size()));
    for (void* output : outputs)
      std::memcpy(static_cast<std::byte*>(output) + at, block.data(), size);
  }
}

void reduce(Outputs outputs, Inputs inputs, std::size_t count, DataType type, Op op) {
  if (!is_floating(type)) return reduce_integers(outputs, inputs, count * size_of(type), type, op);
  const Scaling scaling = op == Op::avg ? Scaling::dividing_by(inputs.size()) : Scaling{};
  reduce_floats(outputs, inputs, count, type, op, scaling);
}

void scale_floats(ConstBuffer in, Buffer out, Scaling scaling) {
  const std::array outputs{out.data()};
  const std::array inputs{in.data()};
  reduce_floats(outputs, inputs, in.count(), in.type(), Op::sum, scaling);
}

void divide(Buffer data, int divisor) {
  if (is_floating(data.type())) return scale_floats(data, data, Scaling::dividing_by(divisor));
  kernels_for(data.type()).divide(data.data(), data.size_bytes(), divisor);
}

void scale(ConstBuffer in, Buffer out, double factor) { scale_floats(in, out, {factor, 1}); }

template <class From, class To>
void convert_elements(const void* in, void* out, std::size_t count) {
  const auto* from = static_cast<const From*>(in);
  auto* to = static_cast<To*>(out);
  const hn::ScalableTag<float> d;
  std::size_t i = 0;
  for (; i + hn::Lanes(d) <= count; i += hn::Lanes(d)) store(load(d, from + i), d, to + i);
  std::copy(from + i, from + count, to + i);
}

void convert(ConstBuffer in, Buffer out) {
  if (in.type() == DataType::float16) {
    convert_elements<float16, float>(in.data(), out.data(), in.count());
  } else {
    convert_elements<float, float16>(in.data(), out.data(), in.count());
  }
}

}  // namespace

constexpr Kernels table{HWY_STR(HWY_NAMESPACE), reduce, divide, scale, convert};

}  // namespace cohort::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cohort::detail {

std::vector<Kernels> runnable_kernels() {
  std::vector<Kernels> sets;
#if defined(__x86_64__)
  // Every CPU with these also has the F16C, BMI and AES that Highway's targets assume.
  [[maybe_unused]] const bool avx2 = __builtin_cpu_supports("avx2") &&
                                     __builtin_cpu_supports("fma") &&
                                     __builtin_cpu_supports("bmi2");
#if HWY_TARGETS & HWY_AVX3
  if (avx2 && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq")) {
    sets.push_back(N_AVX3::table);
  }
#endif
#if HWY_TARGETS & HWY_AVX2
  if (avx2) sets.push_back(N_AVX2::table);
#endif
#endif
  sets.push_back(HWY_STATIC_DISPATCH(table));
  return sets;
}

}  // namespace cohort::detail
#endif
