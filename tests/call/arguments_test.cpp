// Misuse: what does not compile, and what is refused before any traffic.
#include <list>

#include "support/ranks.hpp"

namespace cohort::test {
namespace {

// Each of these asks whether a call compiles with an argument of type T. A reference type stands
// for a named variable, and any other for a temporary.
template <class T>
concept Reduces = requires { cohort::all_reduce(std::declval<T>()); };
template <class T>
concept Receives = requires { cohort::recv(std::declval<T>(), 0); };
template <class T>
concept Sends = requires { cohort::send(std::declval<T>(), 0); };
template <class T>
concept GathersInto = requires(ConstBuffer in) { cohort::all_gather(in, std::declval<T>()); };
template <class T>
concept SendsAsync = requires { cohort::send_async(std::declval<T>(), 0); };
template <class T>
concept ReducesAsync = requires { cohort::all_reduce_async(std::declval<T>()); };
template <class T>
concept GathersAsync = requires(Buffer out) { cohort::all_gather_async(std::declval<T>(), out); };
template <class T>
concept ReducesValue = requires { cohort::all_reduce_value(std::declval<T>()); };
template <class T>
concept BroadcastsValue = requires { cohort::broadcast_value(std::declval<T>()); };

using Floats = std::vector<float>;

static_assert(Reduces<Floats&> && Reduces<std::span<float>> && Reduces<std::array<bool, 3>&>);
static_assert(Reduces<float (&)[3]> && Reduces<Allocation<bfloat16>&> && Reduces<Buffer>);
static_assert(!Reduces<const Floats&> && !Reduces<std::span<const float>> && !Reduces<ConstBuffer>);
static_assert(!Reduces<Floats>, "the result would be lost");
static_assert(Receives<Floats&> && !Receives<const Floats&>);
static_assert(GathersInto<Floats&> && !GathersInto<const Floats&> && !GathersInto<Floats>);

static_assert(Sends<const Floats&> && Sends<Floats> && Sends<std::string_view>);
static_assert(!Sends<std::vector<bool>&> && !Reduces<std::vector<bool>&>);
static_assert(!Sends<std::list<float>&> && !Sends<float*> && !Sends<float&>);
static_assert(!Sends<std::vector<long double>&> && !Sends<std::vector<std::string>&>);

static_assert(SendsAsync<const Floats&> && SendsAsync<std::span<const float>>);
static_assert(!SendsAsync<Floats> && !SendsAsync<const Floats> && !SendsAsync<std::array<int, 2>>);
static_assert(ReducesAsync<Floats&> && !ReducesAsync<Floats>);
static_assert(GathersAsync<Floats&> && !GathersAsync<Floats>);

static_assert(ReducesValue<double> && !ReducesValue<std::string> && !ReducesValue<float*>);
static_assert(BroadcastsValue<Floats> && BroadcastsValue<const char*>);
static_assert(!BroadcastsValue<int*> && !BroadcastsValue<std::span<int>>);
static_assert(!BroadcastsValue<std::optional<std::string_view>>, "only its address would travel");
static_assert(!BroadcastsValue<std::array<const char*, 1>> && !BroadcastsValue<std::variant<int*>>);
static_assert(!BroadcastsValue<Buffer> && !BroadcastsValue<Counts>);
static_assert(BroadcastsValue<std::optional<int>> && BroadcastsValue<std::array<int, 2>>);
static_assert(!BroadcastsValue<std::list<int>>, "it has no codec");

static_assert(!std::is_copy_constructible_v<Work> && std::is_nothrow_move_constructible_v<Work>);

// Only one rank of three makes the bad calls. Had one of them sent anything or taken a sequence
// number, the all_reduce that follows would not match.
void on_one_rank(int which, const std::function<void()>& bad_calls) {
  on_ranks("shm", 3, [&](int rank) {
    if (rank == which) bad_calls();
    EXPECT_EQ(all_reduce_value(rank), 3);
  });
}

#define EXPECT_REFUSED(call, pattern) \
  EXPECT_THAT(error_of([&] { (void)(call); }), ContainsRegex(pattern))

using Sizes = std::vector<std::size_t>;

TEST(Refusal, OfWrongSizes) {
  on_one_rank(1, [] {
    Floats two(2);
    Floats five(5);
    Floats six(6);
    Floats more(6);
    EXPECT_REFUSED(all_reduce(two, five), "all_reduce.*5");
    EXPECT_REFUSED(all_reduce_async(two, five), "all_reduce.*5");
    EXPECT_REFUSED(broadcast(two, five, 1), "broadcast.*2");
    EXPECT_REFUSED(reduce(two, five, Op::sum, 1), "reduce.*5");
    EXPECT_REFUSED(all_gather(two, five), "all_gather.*5");
    EXPECT_REFUSED(gather(two, five, 1), "gather.*5");
    EXPECT_REFUSED(scatter(five, two, 1), "scatter.*5");
    EXPECT_REFUSED(reduce_scatter(five, two), "reduce_scatter.*5");
    EXPECT_REFUSED(all_to_all(six, five), "all_to_all.*5");
    EXPECT_REFUSED(all_to_all(five, Buffer(more).slice(0, 5)), "all_to_all.*5");
    EXPECT_REFUSED(send_recv(two, 1, five, 1), "send_recv.*5");

    EXPECT_REFUSED(all_gather_v(two, six, Sizes{4, 2}), "all_gather_v.*3 ranks.*got 2");
    EXPECT_REFUSED(all_gather_v(two, six, Sizes{1, 3, 2}), "all_gather_v.*2");
    EXPECT_REFUSED(gather_v(two, six, Sizes{1, 2, 2}, 1), "gather_v.*6");
    EXPECT_REFUSED(scatter_v(six, two, Sizes{1, 2, 2}, 1), "scatter_v.*6");
    EXPECT_REFUSED(reduce_scatter_v(six, two, Sizes{2, 1, 3}), "reduce_scatter_v.*2");
    EXPECT_REFUSED(all_to_all_v(six, more, Sizes{2, 2, 2}, Sizes{2, 2, 1}), "all_to_all_v.*6");
    EXPECT_REFUSED(all_to_all_v(six, more, Sizes{2, 2, 2}, Sizes{2, 1, 3}), "all_to_all_v");
    // These counts add up to 6 only by wrapping around.
    EXPECT_REFUSED(all_gather_v(two, six, Sizes{SIZE_MAX, 2, 5}), "all_gather_v");
    EXPECT_REFUSED(all_reduce(Buffer(two.data(), SIZE_MAX / 2)), "all_reduce");
    EXPECT_REFUSED(allocate<double>(SIZE_MAX / 4), "allocate");
    EXPECT_REFUSED(all_reduce(Buffer(nullptr, 4, DataType::float32)), "all_reduce.*null");
  });
}

TEST(Refusal, OfWrongRootsAndPeers) {
  on_one_rank(2, [] {
    Floats one(1);
    Floats other(1);
    Floats three(3);
    EXPECT_REFUSED(broadcast(one, 3), "broadcast.*3");
    EXPECT_REFUSED(broadcast_value(std::string("text"), -1), "broadcast.*-1");
    EXPECT_REFUSED(reduce(one, Op::sum, -1), "reduce.*-1");
    EXPECT_REFUSED(gather(one, three, 7), "gather.*7");
    EXPECT_REFUSED(scatter_async(three, one, 7), "scatter.*7");
    EXPECT_REFUSED(send(one, 3), "send.*3");
    EXPECT_REFUSED(recv(one, -1), "recv.*-1");
    EXPECT_REFUSED(send(one, 2), "send.*self");
    EXPECT_REFUSED(recv_async(one, 2), "recv.*self");
    EXPECT_REFUSED(send_recv(one, 2, other, 0), "send_recv.*self");
    EXPECT_REFUSED(send_recv(one, 0, other, 5), "source is rank 5");
  });
}

TEST(Refusal, OfOverlaps) {
  on_one_rank(1, [] {
    Floats memory(12);
    const Buffer all(memory);
    EXPECT_REFUSED(all_reduce(all.slice(0, 4), all.slice(3, 4)), "all_reduce.*overlap");
    EXPECT_REFUSED(broadcast(all.slice(1, 4), all.slice(0, 4), 1), "broadcast.*overlap");
    EXPECT_REFUSED(all_gather(all.slice(0, 4), all), "all_gather.*overlap");
    EXPECT_REFUSED(gather(all.slice(5, 4), all, 1), "gather.*overlap");
    EXPECT_REFUSED(scatter(all, all.slice(8, 4), 1), "scatter.*overlap");
    EXPECT_REFUSED(reduce_scatter(all, all.slice(0, 4)), "reduce_scatter.*overlap");
    EXPECT_REFUSED(all_to_all(all, all), "all_to_all.*overlap");
    EXPECT_REFUSED(send_recv(all, 0, all, 2), "send_recv.*overlap");
    EXPECT_REFUSED(all_reduce_list({all.slice(6, 4), all.slice(0, 2), all.slice(3, 4)}), "overlap");
  });
}

TEST(Refusal, OfWrongTypesAndOperators) {
  on_one_rank(0, [] {
    Floats floats(3);
    std::vector<int> ints(3);
    std::vector<std::byte> bytes(3);
    EXPECT_REFUSED(all_reduce(floats, ints), "float32.*int32|int32.*float32");
    EXPECT_REFUSED(all_reduce_list({floats, ints}), "float32.*int32|int32.*float32");
    EXPECT_REFUSED(all_reduce(floats, Op::bit_xor), "bit_xor");
    EXPECT_REFUSED(all_reduce_value(float16(1), Op::bit_and), "float16");
    EXPECT_REFUSED(all_reduce(bytes, Op::bit_or), "byte");
    EXPECT_REFUSED(all_reduce(ints, {Op::sum, 0.5}), "scal.*int32|int32.*scal");
    EXPECT_REFUSED(reduce(ints, {Op::sum, 1, 2}), "scal.*int32|int32.*scal");
    EXPECT_REFUSED(all_reduce(floats, static_cast<Op>(99)), "operator is unknown");
    EXPECT_REFUSED(all_reduce(Buffer(floats.data(), 1, static_cast<DataType>(99))), "unknown type");
    EXPECT_REFUSED(barrier({.timeout = Seconds(-1)}), "timeout");
    EXPECT_EQ(world().support(DataType::float32, Op::bit_or), Support::unsupported);
  });
}

}  // namespace
}  // namespace cohort::test
