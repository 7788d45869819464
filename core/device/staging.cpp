#include "device/staging.hpp"

#include <array>
#include <list>
#include <mutex>

#include "device/patience.hpp"
#include "device/pieces.hpp"

namespace cohort::detail {
namespace {

// Two slots that take turns, and the stream that fills and empties them.
struct Stage {
  explicit Stage(const Gpu& on) : gpu(on) {}

  [[nodiscard]] static std::byte* slot(const Gpu::Owned& memory, std::size_t piece) {
    return static_cast<std::byte*>(memory.get()) + (piece % 2 * piece_limit);
  }
  [[nodiscard]] const Gpu::Owned& event(std::size_t piece) const { return events[piece % 2]; }

  void add_device_memory() {
    if (on_device == nullptr) on_device = gpu.new_memory(2 * piece_limit);
  }

  Gpu gpu;
  Gpu::Owned stream = gpu.new_stream();
  std::array<Gpu::Owned, 2> events{gpu.new_event(), gpu.new_event()};
  Gpu::Owned pinned = gpu.new_pinned_memory(2 * piece_limit);
  Gpu::Owned on_device;
  bool interrupted = false;  // A failed call left work on the stream.
};

// Stages are kept until the process ends, because freeing them would wait for the whole GPU.
class Lease {
 public:
  explicit Lease(const Gpu& gpu) {
    {
      const std::lock_guard lock(pool().mutex);
      std::list<Stage>& spare = pool().spare;
      const auto found = std::find_if(spare.begin(), spare.end(), [&](const Stage& stage) {
        return stage.gpu.device() == gpu.device() && is_idle(stage);
      });
      if (found != spare.end()) held_.splice(held_.end(), spare, found);
    }
    if (held_.empty()) held_.emplace_back(gpu);
    held_.front().interrupted = false;
  }
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;

  ~Lease() {
    held_.front().interrupted = std::uncaught_exceptions() > exceptions_;
    const std::lock_guard lock(pool().mutex);
    pool().spare.splice(pool().spare.begin(), held_);
  }

  Stage* operator->() { return &held_.front(); }

 private:
  struct Pool {
    std::mutex mutex;
    std::list<Stage> spare;
  };

  static Pool& pool() {
    static auto* const instance = new Pool;
    return *instance;
  }

  static bool is_idle(const Stage& stage) {
    if (!stage.interrupted) return true;
    stage.gpu.record(stage.event(0), stage.stream.get());
    const auto patience = deadline_in(std::chrono::milliseconds(10));
    while (!stage.gpu.has_passed(stage.event(0))) {
      if (Clock::now() > patience) return false;
    }
    return true;
  }

  std::list<Stage> held_;
  int exceptions_ = std::uncaught_exceptions();
};

Request request_of(const cohort_call& call, int ranks) {
  const auto view = [](const cohort_buffer& buffer) {
    return Buffer(buffer.data, buffer.count, static_cast<DataType>(buffer.type));
  };
  const auto counts = [&](const std::uint64_t* first) {
    return first != nullptr ? Counts(first, ranks) : Counts();
  };
  Request request{.operation = static_cast<Operation>(call.operation),
                  .options = {},
                  .in = view(call.input),
                  .out = view(call.output),
                  .in_counts = counts(call.input_counts),
                  .out_counts = counts(call.output_counts),
                  .block = call.block_count};
  return request;
}

}  // namespace

void stage_to_host(Engine& engine, const Transport& transport, Request request,
                   const Gpu::Owned& ready, bool compare, std::int64_t timeout_ns) {
  if (request.operation == Operation::all_to_all_v) {
    request.block = engine.agree(request, std::exchange(compare, false), timeout_ns);
  }
  const Gpu gpu(request.in.device().index);
  const Pieces pieces(request, transport.topology().size());
  Lease stage(gpu);
  void* stream = stage->stream.get();
  const auto await = [&](const Gpu::Owned& event) {
    poll_until(transport.job(), [&] { return gpu.has_passed(event); });
  };
  const auto fetch = [&](std::size_t piece) {
    pieces.for_each_input(piece, [&](ConstBuffer part, std::size_t offset) {
      gpu.copy(Stage::slot(stage->pinned, piece) + offset, part.data(), part.size_bytes(), stream);
    });
    gpu.record(stage->event(piece), stream);
  };

  gpu.order(ready, stream);
  fetch(0);
  for (std::size_t piece = 0; piece < pieces.count(); ++piece) {
    if (piece + 1 < pieces.count()) fetch(piece + 1);
    await(stage->event(piece));
    std::byte* slot = Stage::slot(stage->pinned, piece);
    const Request part = pieces.request(piece, slot, {});
    if (request.operation < Operation::send) {
      engine.run(part, compare && piece == 0, timeout_ns);
    } else {
      engine.transfer(part, compare && piece == 0, timeout_ns);
    }
    pieces.for_each_output(piece, [&](Buffer to, std::size_t offset) {
      gpu.copy(to.data(), slot + offset, to.size_bytes(), stream);
    });
  }
  gpu.record(stage->event(0), stream);
  await(stage->event(0));
}

void stage_to_device(const Transport& transport, const cohort_call& call) {
  const Gpu gpu(transport.capabilities().device);
  const Request whole = request_of(call, transport.topology().size());
  const Pieces pieces(whole, transport.topology().size());
  const bool only_reads =
      call.operation == COHORT_BROADCAST && call.root == transport.topology().rank;
  Lease stage(gpu);
  stage->add_device_memory();
  void* stream = stage->stream.get();

  const auto launch = [&](std::size_t piece) {
    std::byte* pinned = Stage::slot(stage->pinned, piece);
    std::byte* on_device = Stage::slot(stage->on_device, piece);
    const Request part = pieces.request(piece, on_device, gpu.device());
    if (call.operation != COHORT_BROADCAST || only_reads) {
      pieces.for_each_input(piece, [&](ConstBuffer from, std::size_t offset) {
        std::memcpy(pinned + offset, from.data(), from.size_bytes());
      });
      gpu.copy(on_device, pinned, part.in.size_bytes(), stream);
    }
    cohort_call staged = call;
    const cohort_call buffers = make_call(call.operation, part.in, part.out, part.block);
    staged.input = buffers.input;
    staged.output = buffers.output;
    staged.block_count = buffers.block_count;
    if (call.input_counts != nullptr) staged.input_counts = part.in_counts.data();
    if (call.output_counts != nullptr) staged.output_counts = part.out_counts.data();
    staged.stream = stream;
    transport.submit_as_is(staged);
    const auto output = static_cast<std::byte*>(part.out.data()) - on_device;
    if (!only_reads) gpu.copy(pinned + output, part.out.data(), part.out.size_bytes(), stream);
    gpu.record(stage->event(piece), stream);
  };
  const auto collect = [&](std::size_t piece) {
    poll_until(transport.job(), [&] {
      // In this order, because an abort also lets the event pass.
      const bool passed = gpu.has_passed(stage->event(piece));
      transport.poll();
      return passed;
    });
    if (only_reads) return;
    pieces.for_each_output(piece, [&](Buffer to, std::size_t offset) {
      std::memcpy(to.data(), Stage::slot(stage->pinned, piece) + offset, to.size_bytes());
    });
  };

  launch(0);
  for (std::size_t piece = 0; piece < pieces.count(); ++piece) {
    if (piece + 1 < pieces.count()) launch(piece + 1);
    collect(piece);
  }
}

void reserve_staging(const Gpu& gpu) {
  Lease first(gpu);
  Lease second(gpu);
  first->add_device_memory();
  second->add_device_memory();
}

}  // namespace cohort::detail
