// Values of the user's own types, DLPack tensors, and results worked out by hand.
#include <dlpack/dlpack.h>

#include <cmath>
#include <cstdint>

// What DLPack 1.0 added, so that versioned tensors are tested with an older header too.
#ifndef DLPACK_MAJOR_VERSION
#define DLPACK_MAJOR_VERSION 1
#define DLPACK_FLAG_BITMASK_READ_ONLY 1UL
struct DLManagedTensorVersioned {
  struct {
    std::uint32_t major, minor;
  } version;
  void* manager_ctx;
  void (*deleter)(DLManagedTensorVersioned*);
  std::uint64_t flags;
  DLTensor dl_tensor;
};
#endif

#include "cohort/dlpack.hpp"
#include "support/ranks.hpp"

namespace {

struct Sample {
  std::string name;
  std::vector<float> values;
  bool operator==(const Sample&) const = default;
};

struct Point {
  double x;
  int y;
  bool operator==(const Point&) const = default;
};

}  // namespace

// Trivially copyable, so only its codec keeps `cache` from travelling.
struct Cached {
  explicit Cached(int number) : value(number) {}
  int value;
  const void* cache = nullptr;
};

template <>
struct cohort::Codec<Cached> {
  static void encode(Encoder& out, const Cached& cached) { out.put(cached.value); }
  static Cached decode(Decoder& in) { return Cached(in.get<int>()); }
};

template <>
struct cohort::Codec<Sample> {
  static void encode(Encoder& out, const Sample& sample) { out.put(sample.name, sample.values); }
  static Sample decode(Decoder& in) {
    return {in.get<std::string>(), in.get<std::vector<float>>()};
  }
};

namespace cohort::test {
namespace {

template <class Make>
void expect_travels(const Make& make) {
  EXPECT_TRUE(broadcast_value(make(get_rank()), 2) == make(2));
  EXPECT_TRUE(all_gather_value(make(get_rank())) == (std::vector{make(0), make(1), make(2)}));
}

Sample sample_of(int rank) { return {std::string(rank, 'x'), std::vector(rank * 3000, 0.5F)}; }

TEST(Codecs, CarryUserTypesAndContainersOfAnySize) {
  on_ranks("shm", 3, [](int) {
    expect_travels(sample_of);
    expect_travels([](int rank) { return rank == 1; });
    expect_travels([](int rank) { return Point{rank + 0.1, -rank}; });
    expect_travels([](int rank) { return std::vector<bool>(rank * 5, true); });
    expect_travels([](int rank) { return std::filesystem::path("a b") / std::to_string(rank); });
    expect_travels([](int rank) {
      const auto maybe = rank == 1 ? std::nullopt : std::optional(sample_of(rank));
      return std::tuple(rank, maybe, std::map<std::string, Point>{{"", {1, rank}}, {"b", {}}});
    });
    EXPECT_EQ(broadcast_value(get_rank() == 0 ? "literal" : "other"), "literal");
  });
}

TEST(Codecs, CarrySetsHashMapsAndArraysOfText) {
  using Value = std::tuple<std::set<int>, std::unordered_map<std::string, double>,
                           std::array<std::string, 2>, std::vector<bool>>;
  const auto of = [](int rank) {
    return Value{{rank, 7}, {{"loss", rank}}, {"", std::to_string(rank)}, {true, rank == 0}};
  };
  on_ranks("shm", 2,
           [&](int rank) { EXPECT_EQ(all_gather_value(of(rank)), (std::vector{of(0), of(1)})); });
}

TEST(Codecs, OfUserTypesApplyInsideArraysAndOptionals) {
  Cached cached(4);
  cached.cache = &cached;
  using Value = std::optional<std::array<Cached, 1>>;
  const Cached arrived = detail::decode<Value>(detail::encode(Value({cached}))).value()[0];
  EXPECT_EQ(arrived.value, 4);
  EXPECT_EQ(arrived.cache, nullptr);
}

TEST(Counts, CanBeWrittenInTheCall) {
  on_ranks("shm", 2, [](int rank) {
    const std::vector<int> mine(rank + 1, rank + 5);
    std::vector<int> all(3);
    Work work = all_gather_v_async(mine, all, {1, 2});
    work.wait();
    EXPECT_EQ(all, (std::vector{5, 6, 6}));
  });
}

TEST(Codecs, RefuseBytesOfAnotherType) {
  const std::string bytes = detail::encode(sample_of(1));
  for (const std::string& damaged : {bytes.substr(0, bytes.size() - 1), bytes + "x",
                                     std::string(8, '\xFF') + bytes, std::string()}) {
    EXPECT_THAT(error_of([&] { detail::decode<Sample>(damaged); }), HasSubstr("does not decode"));
  }
}

class Arithmetic : public testing::TestWithParam<std::string> {};
INSTANTIATE_TEST_SUITE_P(, Arithmetic, testing::ValuesIn(transports()), backend_name);

// Long enough for every backend's vector code and its tail.
template <class T>
void expect_reduces(T first, T second, Op op, double expected) {
  std::vector<T> data(10007, get_rank() == 0 ? first : second);
  all_reduce(data, op);
  EXPECT_EQ(std::count(data.begin(), data.end(), static_cast<T>(expected)), data.size())
      << name_of(op) << " of " << name_of(data_type_of<T>) << " gave " << +data[0];
}

// These do not rest on the conformance suite's model, so they also check that.
TEST_P(Arithmetic, GivesTheDocumentedExamples) {
  on_ranks(GetParam(), 2, [](int rank) {
    expect_reduces<bfloat16>(1.5F, 2.5F, Op::avg, 2);
    expect_reduces<float16>(60000.0F, 60000.0F, Op::avg, 60000);
    expect_reduces<std::uint8_t>(200, 100, Op::sum, 44);
    expect_reduces<std::uint8_t>(200, 100, Op::avg, 22);
    expect_reduces<std::int16_t>(32767, 1, Op::sum, -32768);
    expect_reduces<int>(-3, 0, Op::avg, -1);
    expect_reduces<std::uint64_t>(1, 1ULL << 63U, Op::max, 0x1p63);
    EXPECT_TRUE(std::isnan(all_reduce_value(rank == 0 ? 1.0F : NAN, Op::min)));
    EXPECT_TRUE(std::signbit(all_reduce_value(rank == 0 ? 0.0 : -0.0, Op::min)));
    EXPECT_FALSE(std::signbit(all_reduce_value(rank == 0 ? -0.0 : 0.0, Op::max)));
    EXPECT_TRUE(all_reduce_value(true, Op::sum));
    EXPECT_FALSE(all_reduce_value(rank == 0, Op::avg));
    EXPECT_EQ(all_reduce_value(rank + 1.0, {Op::product, 2, 0.5}), 4.0);
  });
}

struct Tensor {
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> strides{};
  DLDataType type{kDLFloat, 32, 1};
  DLDevice device{kDLCPU, 0};

  DLTensor over(void* data, std::uint64_t offset = 0) {
    const auto axes = static_cast<int>(shape.size());
    return {data,  device, axes, type, shape.data(), strides.empty() ? nullptr : strides.data(),
            offset};
  }
};

Buffer view_of(Tensor tensor) {
  static std::array<double, 24> memory;
  return from_dlpack(tensor.over(memory.data()));
}

TEST(DLPack, ATensorIsReducedInItsOwnMemory) {
  on_ranks("shm", 2, [](int rank) {
    std::vector<float> memory(6, static_cast<float>(rank + 1));
    all_reduce(from_dlpack(Tensor{{2, 2}, {2, 1}}.over(memory.data(), sizeof(float))));
    EXPECT_THAT(memory, ElementsAre(rank + 1, 3, 3, 3, 3, rank + 1));
  });
}

TEST(DLPack, AReadOnlyTensorServesAsInputButNotAsOutput) {
  on_ranks("shm", 2, [](int rank) {
    Tensor pair{{2}};
    std::vector<float> in(2, static_cast<float>(rank + 1));
    std::vector<float> out(2);
    const DLManagedTensorVersioned read_only{
        {1, 0}, nullptr, nullptr, DLPACK_FLAG_BITMASK_READ_ONLY, pair.over(in.data())};
    // A later minor version, and a flag that does not concern cohort.
    DLManagedTensorVersioned writable{{1, 99}, nullptr, nullptr, 2, pair.over(out.data())};

    all_reduce_async(from_dlpack(read_only), from_dlpack(writable)).wait();
    all_reduce(from_dlpack(writable));
    EXPECT_THAT(out, ElementsAre(6, 6));
    all_reduce(from_dlpack(read_only), out, Op::max);
    EXPECT_THAT(out, ElementsAre(2, 2));
    EXPECT_THAT(error_of([&] { all_reduce(from_dlpack(read_only)); }), HasSubstr("read-only"));
    EXPECT_THAT(in, ElementsAre(rank + 1, rank + 1));

    writable.version.major = 2;
    EXPECT_THAT(error_of([&] { (void)from_dlpack(writable); }), HasSubstr("major version 2"));
  });
}

TEST(DLPack, TakesEveryContiguousLayout) {
  EXPECT_EQ(view_of({{2, 3, 4}}).count(), 24);
  EXPECT_EQ(view_of({{2, 1, 4}, {4, 99, 1}}).count(), 8);
  EXPECT_EQ(view_of({{}}).count(), 1);
  EXPECT_EQ(view_of({{3, 0}, {7, 7}}).count(), 0);
  EXPECT_EQ(view_of({.shape = {2}, .type = {kDLBfloat, 16, 1}}).type(), DataType::bfloat16);
  EXPECT_EQ(view_of({.shape = {2}, .type = {kDLFloat, 16, 1}}).type(), DataType::float16);
  EXPECT_EQ(view_of({.shape = {2}, .type = {kDLUInt, 64, 1}}).type(), DataType::uint64);
  EXPECT_EQ(view_of({.shape = {2}, .type = {6, 8, 1}}).type(), DataType::boolean);
  EXPECT_TRUE(view_of({.shape = {2}, .device = {kDLCUDA, 3}}).device() == Device::cuda(3));
  EXPECT_TRUE(view_of({.shape = {2}, .device = {kDLCUDAHost, 3}}).device() == Device{});
}

TEST(DLPack, RefusesWhatIsNotAFlatBuffer) {
  const auto refusal = [](const Tensor& tensor) { return error_of([&] { view_of(tensor); }); };
  EXPECT_THAT(refusal({{2, 3}, {1, 2}}), HasSubstr("not contiguous: axis 1 has stride 2, not 1"));
  EXPECT_THAT(refusal({{2, 3}, {0, 1}}), HasSubstr("axis 0 has stride 0, not 3"));
  EXPECT_THAT(refusal({{-2}}), HasSubstr("the length -2"));
  EXPECT_THAT(refusal({{1LL << 40, 1LL << 40}}), HasSubstr("no valid shape"));
  EXPECT_THAT(refusal({.shape = {2}, .type = {kDLComplex, 64, 1}}), HasSubstr("type code 5"));
  EXPECT_THAT(refusal({.shape = {2}, .type = {kDLFloat, 32, 4}}), HasSubstr("4 lanes"));
  EXPECT_THAT(refusal({.shape = {2}, .device = {kDLROCM, 0}}), HasSubstr("device type 10"));
  EXPECT_THAT(error_of([] { (void)from_dlpack(Tensor{{2}}.over(nullptr)); }), HasSubstr("no data"));
}

}  // namespace
}  // namespace cohort::test
