#include "bench/measure.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <numeric>

#include "cohort/device.hpp"
#include "device/device_runtime.hpp"
#include "os/deadline.hpp"

namespace cohort::bench {
namespace {

using detail::Clock;
using detail::DeviceRuntime;
using enum Operation;

// Inputs repeat after this many elements, and are small enough for every type to hold their sums.
constexpr std::size_t period = 101;
using Pattern = std::array<double, period>;

bool is_any(Operation operation, std::initializer_list<Operation> list) {
  return std::find(list.begin(), list.end(), operation) != list.end();
}

bool splits_input(Operation operation) {
  return is_any(operation,
                {scatter, scatter_v, reduce_scatter, reduce_scatter_v, all_to_all, all_to_all_v});
}

bool splits_output(Operation operation) {
  return is_any(operation, {gather, gather_v, all_gather, all_gather_v, all_to_all, all_to_all_v});
}

template <class Fn>
auto with_type(DataType type, const Fn& fn) {
  switch (type) {
    case DataType::float16:
      return fn(float16{});
    case DataType::bfloat16:
      return fn(bfloat16{});
    case DataType::float32:
      return fn(float{});
    case DataType::float64:
      return fn(double{});
    default:
      break;
  }
  // No value here is negative, so signed types have the same bits.
  if (size_of(type) == 1) return fn(std::uint8_t{});
  if (size_of(type) == 2) return fn(std::uint16_t{});
  return size_of(type) == 4 ? fn(std::uint32_t{}) : fn(std::uint64_t{});
}

int input_value(const Plan& plan, int rank, int ranks, std::size_t index) {
  if (!is_reduction(plan.operation)) return static_cast<int>((index + (rank * 31UL)) % period);
  if (index % ranks == static_cast<std::size_t>(rank)) return 2 + static_cast<int>(index % 5);
  if (plan.op == Op::product) return 1;
  return rank < 64 ? static_cast<int>((index + (rank / 2)) % 2) : 0;
}

int combine(Op op, int a, int b) {
  switch (op) {
    case Op::product:
      return a * b;
    case Op::min:
      return std::min(a, b);
    case Op::max:
      return std::max(a, b);
    case Op::bit_and:
      return a & b;
    case Op::bit_or:
      return a | b;
    case Op::bit_xor:
      return a ^ b;
    default:
      return a + b;
  }
}

Pattern input_of(const Plan& plan, int rank, int ranks) {
  Pattern pattern{};
  for (std::size_t i = 0; i < period; ++i) pattern.at(i) = input_value(plan, rank, ranks, i);
  return pattern;
}

Pattern reduction_of(const Plan& plan, int ranks) {
  Pattern pattern{};
  for (std::size_t i = 0; i < period; ++i) {
    int value = input_value(plan, 0, ranks, i);
    for (int rank = 1; rank < ranks; ++rank) {
      value = combine(plan.op, value, input_value(plan, rank, ranks, i));
    }
    const double exact = plan.op == Op::avg ? 1.0 * value / ranks : value;
    pattern.at(i) = is_floating(plan.type) ? exact : std::floor(exact);
  }
  return pattern;
}

void fill(Buffer buffer, const Pattern& pattern) {
  with_type(buffer.type(), [&]<class T>(T) {
    auto* data = static_cast<T*>(buffer.data());
    for (std::size_t i = 0; i < buffer.count(); ++i)
      data[i] = T(static_cast<float>(pattern[i % period]));
  });
}

std::uint64_t count_wrong(ConstBuffer buffer, const Pattern& pattern, std::size_t first,
                          double slack) {
  return with_type(buffer.type(), [&]<class T>(T) {
    const auto* data = static_cast<const T*>(buffer.data());
    std::uint64_t wrong = 0;
    for (std::size_t i = 0; i < buffer.count(); ++i) {
      const double expected = pattern[(first + i) % period];
      wrong += std::abs(static_cast<double>(data[i]) - expected) <= slack * expected ? 0 : 1;
    }
    return wrong;
  });
}

// The buffers of one measurement, in the plan's kind of memory.
class Workspace {
 public:
  Workspace(const Communicator& comm, const Plan& plan) : comm_(comm), plan_(plan) {
    if (plan.memory != Memory::device) return;
    runtime_ = DeviceRuntime(backend_accelerator(), select_device());
    stream_ = runtime_->new_stream();
    event_ = runtime_->new_event();
  }

  [[nodiscard]] void* stream() const { return stream_.get(); }

  /// Memory for an operation. Collective.
  Buffer new_buffer(std::size_t count) {
    const std::size_t bytes = count * size_of(plan_.type);
    if (runtime_) return keep(runtime_->new_memory(bytes), count, runtime_->device());
    if (plan_.memory == Memory::host) return new_host_buffer(count);
    const auto owner = std::make_shared<Allocation<std::byte>>(comm_.allocate<std::byte>(bytes));
    return keep({owner, owner->data()}, count);
  }

  Buffer new_host_buffer(std::size_t count) {
    const std::size_t bytes = count * size_of(plan_.type);
    if (runtime_) return keep(runtime_->new_pinned_memory(bytes), count);
    const auto owner = std::make_shared<std::vector<std::byte>>(bytes);
    return keep({owner, owner->data()}, count);
  }

  void copy(Buffer to, ConstBuffer from) const {
    if (to.device() != Device{} && from.device() != Device{}) {
      runtime_->copy_on_device(to.data(), from.data(), to.size_bytes(), stream());
    } else if (to.device() != Device{}) {
      runtime_->copy_to_device(to.data(), from.data(), to.size_bytes(), stream());
    } else if (from.device() != Device{}) {
      runtime_->copy_to_host(to.data(), from.data(), to.size_bytes(), stream());
    } else if (to.count() != 0) {
      std::memcpy(to.data(), from.data(), to.size_bytes());
    }
    synchronize();
  }

  void synchronize() const {
    if (runtime_) runtime_->synchronize(event_, stream());
  }

 private:
  Buffer keep(std::shared_ptr<void> memory, std::size_t count, Device device = {}) {
    return {kept_.emplace_back(std::move(memory)).get(), count, plan_.type, device};
  }

  const Communicator& comm_;
  const Plan& plan_;
  std::optional<DeviceRuntime> runtime_;
  DeviceRuntime::Owned stream_;
  DeviceRuntime::Owned event_;
  std::vector<std::shared_ptr<void>> kept_;
};

class Run {
 public:
  Run(const Communicator& comm, const Plan& plan, std::size_t count)
      : comm_(comm),
        plan_(plan),
        rank_(comm.get_rank()),
        ranks_(comm.get_world_size()),
        counts_(ranks_, count),
        space_(comm, plan),
        options_{.stream = space_.stream()} {
    const std::size_t in_count = count * (splits_input(plan.operation) ? ranks_ : 1);
    const std::size_t out_count = count * (splits_output(plan.operation) ? ranks_ : 1);
    in_ = space_.new_buffer(in_count);
    out_ = is_in_place() ? in_ : space_.new_buffer(out_count);
    fresh_ = space_.new_host_buffer(in_count);
    fill(fresh_, input_of(plan, rank_, ranks_));
    if (plan.memory != Memory::device) return;
    const Buffer on_host = std::exchange(fresh_, space_.new_buffer(in_count));
    space_.copy(fresh_, on_host);
  }

  /// Each call's time on its slowest rank.
  std::vector<double> time_calls(int iterations) {
    std::vector<double> times(iterations);
    for (double& time : times) {
      // As after a backward pass, the input has just been written by this rank.
      space_.copy(in_, fresh_);
      comm_.barrier();
      const auto start = Clock::now();
      call();
      space_.synchronize();
      time = std::chrono::duration<double, std::micro>(Clock::now() - start).count();
    }
    comm_.all_reduce(times, Op::max);
    return times;
  }

  /// Makes one more call, into an output that holds no earlier result.
  std::uint64_t count_wrong_elements() {
    const Buffer seen = space_.new_host_buffer(out_.count());
    Pattern absent{};
    absent.fill(127);
    fill(seen, absent);
    space_.copy(out_, seen);
    time_calls(1);
    space_.copy(seen, out_);
    return comm_.all_reduce_value(wrong_in(seen));
  }

 private:
  [[nodiscard]] bool is_in_place() const {
    return is_any(plan_.operation, {all_reduce, broadcast, reduce});
  }
  [[nodiscard]] int previous() const { return (rank_ + ranks_ - 1) % ranks_; }

  void call() const {
    const int root = plan_.root;
    switch (plan_.operation) {
      case all_reduce:
        return comm_.all_reduce(in_, plan_.op, options_);
      case broadcast:
        return comm_.broadcast(in_, root, options_);
      case reduce:
        return comm_.reduce(in_, plan_.op, root, options_);
      case all_gather:
        return comm_.all_gather(in_, out_, options_);
      case gather:
        return comm_.gather(in_, out_, root, options_);
      case scatter:
        return comm_.scatter(in_, out_, root, options_);
      case reduce_scatter:
        return comm_.reduce_scatter(in_, out_, plan_.op, options_);
      case all_to_all:
        return comm_.all_to_all(in_, out_, options_);
      case all_gather_v:
        return comm_.all_gather_v(in_, out_, counts_, options_);
      case gather_v:
        return comm_.gather_v(in_, out_, counts_, root, options_);
      case scatter_v:
        return comm_.scatter_v(in_, out_, counts_, root, options_);
      case reduce_scatter_v:
        return comm_.reduce_scatter_v(in_, out_, counts_, plan_.op, options_);
      case all_to_all_v:
        return comm_.all_to_all_v(in_, out_, counts_, counts_, options_);
      case send_recv:
        return comm_.send_recv(in_, (rank_ + 1) % ranks_, out_, previous(), options_);
      default:
        return comm_.barrier(options_);
    }
  }

  [[nodiscard]] std::uint64_t wrong_in(ConstBuffer output) const {
    const Operation operation = plan_.operation;
    if (is_any(operation, {reduce, gather, gather_v}) && rank_ != plan_.root) return 0;
    const std::size_t count = counts_[0];
    const std::size_t first = splits_input(operation) ? rank_ * count : 0;
    if (is_reduction(operation)) {
      // A backend may round an average at every step.
      const double epsilon = size_of(plan_.type) == 2 ? 0x1p-7 : 0x1p-23;
      const bool rounds = plan_.op == Op::avg && is_floating(plan_.type);
      return count_wrong(output, reduction_of(plan_, ranks_), first, rounds ? epsilon * ranks_ : 0);
    }
    if (!splits_output(operation)) {
      const int source = operation == send_recv ? previous() : plan_.root;
      return count_wrong(output, input_of(plan_, source, ranks_), first, 0);
    }
    std::uint64_t wrong = 0;
    for (int source = 0; source < ranks_; ++source) {
      wrong += count_wrong(output.slice(source * count, count), input_of(plan_, source, ranks_),
                           first, 0);
    }
    return wrong;
  }

  const Communicator& comm_;
  const Plan& plan_;
  int rank_;
  int ranks_;
  std::vector<std::size_t> counts_;
  Workspace space_;
  CallOptions options_;
  Buffer in_;
  Buffer out_;
  Buffer fresh_;
};

// The factors of nccl-tests.
double bus_factor(Operation operation, int ranks) {
  const double others = (ranks - 1.0) / ranks;
  if (operation == all_reduce) return 2 * others;
  return splits_input(operation) || splits_output(operation) ? others : 1;
}

}  // namespace

bool is_reduction(Operation operation) {
  return is_any(operation, {all_reduce, reduce, reduce_scatter, reduce_scatter_v});
}

bool has_root(Operation operation) {
  return is_any(operation, {broadcast, reduce, gather, gather_v, scatter, scatter_v});
}

std::optional<Result> measure(const Communicator& comm, const Plan& plan) {
  const int ranks = comm.get_world_size();
  const std::size_t blocks =
      splits_input(plan.operation) || splits_output(plan.operation) ? ranks : 1;
  Result result{.count = plan.bytes / size_of(plan.type) / blocks};
  result.bytes = result.count * blocks * size_of(plan.type);
  if (result.count == 0 && plan.operation != barrier) return std::nullopt;

  Run run(comm, plan, result.count);
  run.time_calls(plan.warmup);
  if (plan.iterations) {
    result.iterations = *plan.iterations;
  } else {
    const auto start = Clock::now();
    run.time_calls(2);
    const double each = comm.all_reduce_value(Seconds(Clock::now() - start).count() / 2, Op::max);
    result.iterations = static_cast<int>(std::clamp(0.1 / each, 5.0, 2000.0));
  }
  std::vector<double> times = run.time_calls(result.iterations);
  result.wrong = run.count_wrong_elements();

  std::sort(times.begin(), times.end());
  const auto percentile = [&](std::size_t p) {
    return times[(((times.size() * p) + 99) / 100) - 1];
  };
  result.mean = std::accumulate(times.begin(), times.end(), 0.0) / result.iterations;
  result.min = times.front();
  result.p50 = percentile(50);
  result.p90 = percentile(90);
  result.p99 = percentile(99);
  result.algorithm_bandwidth = static_cast<double>(result.bytes) / result.mean / 1e3;
  result.bus_bandwidth = result.algorithm_bandwidth * bus_factor(plan.operation, ranks);
  return result;
}

}  // namespace cohort::bench
