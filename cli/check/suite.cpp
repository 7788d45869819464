#include "check/suite.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <deque>
#include <future>
#include <limits>
#include <numeric>
#include <span>
#include <thread>

#include "check/batches.hpp"
#include "check/trial.hpp"
#include "os/deadline.hpp"
#include "os/text.hpp"

namespace cohort::check {
namespace {

constexpr std::size_t KiB = 1024;
constexpr std::size_t MiB = 1024 * KiB;

constexpr std::array floating_types{DataType::float16, DataType::bfloat16, DataType::float32,
                                    DataType::float64};
constexpr std::array reductions{Operation::all_reduce, Operation::reduce, Operation::reduce_scatter,
                                Operation::reduce_scatter_v};

template <class Enum>
std::vector<Enum> from_to(Enum first, Enum last) {
  std::vector<Enum> all;
  for (auto i = static_cast<int>(first); i <= static_cast<int>(last); ++i) {
    all.push_back(static_cast<Enum>(i));
  }
  return all;
}

std::vector<Operation> collectives() {
  return from_to(Operation::all_reduce, Operation::all_to_all_v);
}

// Gives the case fresh data and the next root.
Case numbered(Context& context, const Communicator& comm, Case call) {
  call.seed = ++context.seed;
  const std::string_view name = name_of(call.operation);
  if (!name.starts_with("all_") && !name.starts_with("reduce_scatter")) {
    call.root = static_cast<int>(mix(call.seed, 1) % comm.get_world_size());
  }
  return call;
}

void report(Context& context, Trial& trial) {
  if (const std::string wrong = trial.finish(); !wrong.empty()) context.fail(wrong);
}

void run_on(Context& context, const Communicator& comm, const Case& call) {
  Trial trial(comm, context.memory, numbered(context, comm, call));
  report(context, trial);
}

void run(Context& context, const Case& call) { run_on(context, context.comm, call); }

void expect(Context& context, bool holds, std::string_view what) {
  if (!holds) context.fail(fmt::format("on rank {}, {}", context.comm.get_rank(), what));
}

void expect_refusal(Context& context, std::string_view what, const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    // The subclasses mean that the job has failed.
    if (typeid(error) != typeid(Error)) throw;
    return;
  }
  expect(context, false, fmt::format("{} was not refused", what));
}

// No rank can leave the all_reduce before this one has read the clock, so a barrier that waits for
// the late rank takes at least the delay. That holds under any load and needs no common clock.
void check_barrier(Context& context) {
  const Communicator& comm = context.comm;
  context.verdict = name_of(comm.support(Operation::barrier));
  constexpr std::chrono::milliseconds delay(20);
  const int last = comm.get_world_size() - 1;
  for (int round = 0; round < (context.pass == Pass::direct ? 4 : 2); ++round) {
    const int late = round == 0 || round == 3 ? last : 0;
    (void)comm.all_reduce_value(0.0F);
    const auto start = detail::Clock::now();
    (void)comm.all_reduce_value(0.0F);
    if (comm.get_rank() == late && last != 0) std::this_thread::sleep_for(delay);
    run(context, {.operation = Operation::barrier, .async = round % 2 == 1});
    expect(context, last == 0 || detail::Clock::now() - start >= 0.9 * delay,
           fmt::format("barrier returned before rank {} had entered it", late));
  }
}

void check_unsupported(Context& context, Operation operation) {
  const Communicator& comm = context.comm;
  expect(context, is_point_to_point(operation), "a collective is unsupported");
  if (comm.get_world_size() == 1) return;
  const int peer = (comm.get_rank() + 1) % comm.get_world_size();
  std::array<float, 1> in{};
  std::array<float, 1> out{};
  expect_refusal(context, name_of(operation), [&] {
    if (operation == Operation::send) comm.send(in, peer);
    if (operation == Operation::recv) comm.recv(out, peer);
    if (operation == Operation::send_recv) comm.send_recv(in, peer, out, peer);
  });
}

// Sizes lie on and just past the points where backends change their method.
void check_operation(Context& context, Operation operation) {
  const Support support = context.comm.support(operation);
  context.verdict = name_of(support);
  if (support == Support::unsupported) return check_unsupported(context, operation);

  const bool has_blocks = operation == Operation::all_gather ||
                          (operation >= Operation::gather && !is_point_to_point(operation));
  const std::size_t ranks = context.comm.get_world_size();
  const std::size_t largest = has_blocks ? std::max(9 * MiB / 2 / ranks, 257 * KiB) : 9 * MiB / 2;
  struct Size {
    std::size_t bytes;
    std::size_t extra_elements;
    int variants;
  };
  std::vector<Size> sizes{{0, 1, 2}, {32, 1, 2}, {4 * KiB, 1, 1}};
  if (context.pass == Pass::full) {
    sizes = {{0, 0, 2},         {0, 1, 4},       {32, 0, 1},       {32, 1, 2},
             {4 * KiB, 0, 1},   {4 * KiB, 1, 4}, {64 * KiB, 0, 1}, {64 * KiB, 1, 2},
             {256 * KiB, 3, 2}, {largest, 7, 1}};
    if (operation == Operation::all_reduce) sizes.push_back({MiB, 5, 2});
  }
  auto turn = static_cast<std::size_t>(operation);
  for (const Size& size : sizes) {
    for (int variant = 0; variant < size.variants; ++variant, ++turn) {
      Case call{.operation = operation, .async = turn % 4 >= 2};
      call.form = turn % 2 == 0 ? Form::separate : Form::in_place;
      if (size.variants == 2 && turn % 3 == 0) call.form = Form::in_place_on_odd_ranks;
      // Every backend reduces float32 itself; the types' own rows cover the rest.
      if (!is_reduction(operation)) call.type = static_cast<DataType>(turn % (COHORT_FLOAT64 + 1));
      call.count = (size.bytes / size_of(call.type)) + size.extra_elements;
      run(context, call);
    }
  }
}

void check_type(Context& context, DataType type) {
  std::vector<std::string> native;
  std::size_t defined = 0;
  for (const Op op : from_to(Op::sum, Op::bit_xor)) {
    const Support support = context.comm.support(type, op);
    expect(context, (support != Support::unsupported) == is_defined(type, op),
           fmt::format("{} of {} is listed as {}", name_of(op), name_of(type), name_of(support)));
    if (!is_defined(type, op)) continue;
    if (support == Support::native) native.emplace_back(name_of(op));
    const std::size_t turn = ++defined + static_cast<std::size_t>(type);
    const std::size_t width = size_of(type);
    run(context, {Operation::all_reduce, type, 24 / width, op});
    run(context, {Operation::all_reduce, type, ((op == Op::avg ? 300 : 9) * KiB / width) + 1, op, 0,
                  turn % 2 == 0 ? Form::in_place : Form::separate});
    run(context, {reductions.at(1 + (turn % 3)), type, (5 * KiB / width) + 1, op});
  }
  context.verdict = native.size() == defined ? "native" : "derived";
  if (!native.empty() && native.size() < defined) {
    context.verdict += fmt::format(" (native: {})", detail::join(native, ", "));
  }
}

void run_special_values(Context& context, Op first, Op last) {
  for (const DataType type : floating_types) {
    for (const Op op : from_to(first, last)) {
      const Operation other = reductions.at(1 + (context.seed % 3));
      run(context, {.type = type, .count = 23, .reduction = op, .values = Values::special});
      run(context, {.operation = op == Op::min || op == Op::avg ? Operation::all_reduce : other,
                    .type = type,
                    .count = 4099,
                    .reduction = op,
                    .values = Values::special});
    }
  }
}

// Some device libraries, such as NCCL, drop a NaN in min and max, and take -0.0 for 0.0. That is
// allowed on a device, and the verdict says whether this one does so.
void check_special_values(Context& context) {
  if (!context.memory.is_reduced_on_device()) return run_special_values(context, Op::sum, Op::max);
  run_special_values(context, Op::sum, Op::product);
  bool deviates = false;
  Context lenient = context;
  lenient.fail = [&](const std::string& /*text*/) { deviates = true; };
  run_special_values(lenient, Op::min, Op::max);
  if (context.comm.all_reduce_value(deviates ? 1 : 0) != 0) {
    context.verdict = "passed, without min and max, which follow the device's library";
  }
}

void check_identical_bits(Context& context) {
  for (const DataType type : floating_types) {
    for (const std::size_t count : {4, 301, 70001}) {
      const Case call{.type = type,
                      .count = count,
                      .reduction = context.seed % 2 == 0 ? Op::sum : Op::avg,
                      .values = Values::rounded};
      Trial trial(context.comm, context.memory, numbered(context, context.comm, call));
      report(context, trial);
      const std::uint64_t mine = detail::stable_hash(trial.output_bytes());
      expect(context, context.comm.broadcast_value(mine) == mine,
             describe(call) + " gave other bits than on rank 0");
    }
  }
}

void check_scaling(Context& context) {
  // Negative factors tell scaling before a maximum from scaling after it.
  const std::array<Reduction, 4> scaled{
      {{Op::sum, 0.5, 1}, {Op::avg, 2, -0.25}, {Op::max, -1, 2}, {Op::sum, 1, 4}}};
  for (std::size_t i = 0; i < 4 * reductions.size(); ++i) {
    run(context, {.operation = reductions.at(i / 4),
                  .type = floating_types.at((i + (i / 4)) % 4),
                  .count = i % 5 == 0 ? 70001U : 37U,
                  .reduction = scaled.at(i % 4),
                  .form = i % 3 == 0 ? Form::separate : Form::in_place});
  }
}

void check_lists(Context& context) {
  context.comm.all_reduce_list({});
  run(context, {.count = 0, .list = 3});
  run(context, {.count = 7, .list = 1});
  run(context, {.type = DataType::int16, .count = 3, .reduction = Op::avg, .list = 6});
  run(context, {.count = 1021, .reduction = {Op::sum, 0.5, 4}, .async = true, .list = 40});
  run(context, {.type = DataType::bfloat16, .count = 40001, .reduction = Op::avg, .list = 7});
  run(context, {.count = 300001, .list = 5});
}

void run_on_allocated(Context& context) {
  for (const Allocated where : from_to(Allocated::all, Allocated::inputs)) {
    run(context, {.count = 5, .allocated = where});
    run(context,
        {.count = 20001, .reduction = Op::avg, .form = Form::in_place, .allocated = where});
    run(context, {.count = 300001, .async = true, .allocated = where});
    run(context, {.count = 20001, .allocated = where, .list = 3});
  }
  for (const Operation operation : collectives()) {
    const Allocated where = context.seed % 3 == 0 ? Allocated::on_even_ranks : Allocated::all;
    run(context, {.operation = operation, .count = 20001, .allocated = where});
  }
}

void check_allocate(Context& outer) {
  // That is host memory, and cannot share a call with a device's.
  Memory on_host;
  Context context{outer.comm, on_host, outer.pass, outer.fail};
  const std::size_t count = 1001 * static_cast<std::size_t>(context.comm.get_rank() + 1);
  const auto fresh = context.comm.allocate<std::int64_t>(count);
  expect(context, fresh.size() == count && reinterpret_cast<std::uintptr_t>(fresh.data()) % 64 == 0,
         "allocate gave the wrong size or alignment");
  expect(context, std::all_of(fresh.begin(), fresh.end(), [](auto x) { return x == 0; }),
         "allocate gave memory that is not zeroed");
  run_on_allocated(context);
}

void check_allocate_device(Context& context) {
  if (context.memory.stream() == nullptr) {
    context.verdict = "skipped: it needs --device";
    return;
  }
  // The second round may get the memory that the first has written to and freed.
  for (int round = 0; round < 2; ++round) {
    const std::size_t size = 8008 * static_cast<std::size_t>(context.comm.get_rank() + 1);
    const std::unique_ptr<Block> fresh = context.memory.allocated_block(context.comm, size);
    expect(context, reinterpret_cast<std::uintptr_t>(fresh->data()) % 64 == 0,
           "allocate_device gave the wrong alignment");
    const std::span bytes(fresh->host(), size);
    std::ranges::fill(bytes, std::byte{1});
    fresh->download();
    expect(context, std::ranges::all_of(bytes, [](std::byte x) { return x == std::byte{0}; }),
           "allocate_device gave memory that is not zeroed");
    std::ranges::fill(bytes, std::byte{1});
    fresh->upload();
    fresh->download();
  }
  run_on_allocated(context);
}

void check_in_flight(Context& context) {
  std::deque<Trial> trials;
  for (const Operation operation : from_to(Operation::barrier, Operation::send_recv)) {
    if (context.comm.support(operation) == Support::unsupported) continue;
    const Case call{.operation = operation,
                    .count = trials.size() % 2 == 0 ? 3U : 20001U,
                    .async = operation != Operation::scatter};
    trials.emplace_back(context.comm, context.memory, numbered(context, context.comm, call));
  }
  for (; !trials.empty(); trials.pop_back()) report(context, trials.back());
}

template <class T>
void check_number(Context& context, T value) {
  const int root = context.comm.get_world_size() - 1;
  const T got = context.comm.broadcast_value(context.comm.get_rank() == root ? value : T{1}, root);
  using Bytes = std::array<std::byte, sizeof(T)>;
  expect(context, std::bit_cast<Bytes>(got) == std::bit_cast<Bytes>(value),
         fmt::format("broadcast_value of {} gave {}", value, got));
}

template <class T>
void check_gathered(Context& context, std::string_view what, const std::vector<T>& samples) {
  const std::size_t ranks = context.comm.get_world_size();
  for (std::size_t first = 0; first < samples.size(); first += ranks) {
    std::vector<T> all;
    all.reserve(ranks);
    for (std::size_t rank = 0; rank < ranks; ++rank) {
      all.push_back(first + rank < samples.size() ? samples[first + rank] : T{});
    }
    expect(context, context.comm.all_gather_value(all[context.comm.get_rank()]) == all,
           fmt::format("all_gather_value changed {}", what));
  }
}

void check_values(Context& context) {
  const Communicator& comm = context.comm;
  check_number(context, 0.1);
  check_number(context, 16777217);
  check_number(context, -0.0);
  check_number(context, std::bit_cast<float>(0x7FC01234U));
  check_number(context, std::numeric_limits<std::uint64_t>::max());

  std::string long_text(MiB, ' ');
  for (std::size_t i = 0; i < MiB; ++i) long_text[i] = static_cast<char>('a' + (i % 23));
  check_gathered<std::string>(context, "text", {"", "größer, 大きい", long_text, {"a\0b", 3}});
  check_gathered<std::vector<int>>(context, "vectors", {{1}, {}, {2, 3, 4}});
  expect(context, comm.broadcast_value(comm.is_main_process() ? long_text : "x") == long_text,
         "broadcast_value changed text");

  const int rank = comm.get_rank();
  const int ranks = comm.get_world_size();
  expect(context, comm.all_reduce_value(rank + 1LL) == ranks * (ranks + 1LL) / 2,
         "all_reduce_value gave a wrong sum");
  const std::uint64_t high = std::uint64_t{1} << 63U;
  expect(context, comm.all_reduce_value(rank == 0 ? high : high - rank, Op::max) == high,
         "all_reduce_value gave a wrong maximum of uint64");
}

// `members` are world ranks, in the group's order.
void check_group(Context& context, std::string_view what, const std::optional<Communicator>& group,
                 const std::vector<int>& members) {
  const auto place = std::find(members.begin(), members.end(), context.comm.get_rank());
  expect(context, group.has_value() == (place != members.end()),
         fmt::format("{} has the wrong members", what));
  const std::uint64_t seed = context.seed;
  if (group) {
    expect(context,
           group->get_rank() == place - members.begin() &&
               group->all_gather_value(context.comm.get_rank()) == members,
           fmt::format("{} has the wrong ranks", what));
    for (const Operation operation : {Operation::all_reduce, Operation::broadcast,
                                      Operation::all_to_all_v, Operation::send_recv}) {
      if (group->support(operation) == Support::unsupported) continue;
      run_on(context, *group, {.operation = operation, .count = 2003});
    }
  }
  context.seed = seed + 4;  // On the ranks that sat this one out as well.
}

void check_groups(Context& context) {
  const Communicator& comm = context.comm;
  const int rank = comm.get_rank();
  std::vector<int> descending(comm.get_world_size());
  std::iota(descending.rbegin(), descending.rend(), 0);
  const auto reversed = comm.new_group(descending);
  check_group(context, "a reversed group", reversed, descending);
  if (reversed) {
    // All but its last rank, which is rank 0 of the world.
    std::vector<int> inner(std::max<std::size_t>(descending.size() - 1, 1));
    std::iota(inner.begin(), inner.end(), 0);
    check_group(context, "a nested group", reversed->new_group(inner),
                {descending.data(), descending.data() + inner.size()});
  }
  std::erase_if(descending, [&](int other) { return other % 2 != rank % 2; });
  check_group(context, "a split group", comm.split(rank % 2, -rank), descending);
  check_group(context, "the node's group", comm.node_group(), comm.ranks_on_node());
}

// Two groups at once, each from a thread of its own. The buffers are on the host even under
// --device, since the calls on a device need one order on all ranks.
void check_threads(Context& context) {
  const auto work = [seed = context.seed](const Communicator& group) {
    Memory memory;
    std::string failure;
    const auto fail = [&](const std::string& text) { failure = text; };
    Context own{.comm = group, .memory = memory, .pass = Pass::full, .fail = fail, .seed = seed};
    for (int round = 0; round < 8; ++round) {
      run(own, {.count = 20001});
      run(own, {.operation = Operation::all_gather, .count = 20001});
    }
    return failure;
  };
  const Communicator first = context.comm.split(0).value();
  const Communicator second = context.comm.split(0, -context.comm.get_rank()).value();
  auto other = std::async(std::launch::async, work, second);
  for (const std::string& failure : {work(first), other.get()}) {
    if (!failure.empty()) context.fail(failure);
  }
}

// One buffer of a little over 2 GiB per rank serves all of these.
void check_huge_counts(Context& context) {
  constexpr std::size_t huge = (std::size_t{1} << 31U) + 4099;
  const std::size_t ranks = context.comm.get_world_size();
  for (const Operation operation :
       {Operation::all_reduce, Operation::broadcast, Operation::all_gather, Operation::send}) {
    if (context.comm.support(operation) == Support::unsupported) continue;
    run(context, {.operation = operation,
                  .type = DataType::uint8,
                  .count = operation == Operation::all_gather ? huge / ranks : huge,
                  .form = Form::in_place});
  }
}

}  // namespace

std::vector<Row> suite(bool huge) {
  std::vector<Row> rows{{"barrier", check_barrier, true}};
  for (const Operation operation : from_to(Operation::all_reduce, Operation::send_recv)) {
    rows.push_back({std::string(name_of(operation)),
                    [operation](Context& context) { check_operation(context, operation); }, true});
  }
  for (const DataType type : from_to(DataType::boolean, DataType::float64)) {
    rows.push_back(
        {std::string(name_of(type)), [type](Context& context) { check_type(context, type); }});
  }
  rows.insert(rows.end(), {{"special_values", check_special_values},
                           {"identical_bits", check_identical_bits},
                           {"scaling", check_scaling},
                           {"lists", check_lists},
                           {"batch", check_batches},
                           {"allocate", check_allocate},
                           {"allocate_device", check_allocate_device},
                           {"in_flight", check_in_flight},
                           {"values", check_values},
                           {"groups", check_groups},
                           {"threads", check_threads}});
  if (huge) rows.push_back({"huge_counts", check_huge_counts});
  rows.push_back({.name = "abort", .run = {}, .fault = Fault::absence});
  rows.push_back({.name = "dead_rank", .run = {}, .fault = Fault::death});
  return rows;
}

}  // namespace cohort::check
