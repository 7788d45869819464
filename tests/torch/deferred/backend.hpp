// The stream-ordered backend "deferred", with its accelerator, for the device of device.hpp. The
// ranks meet in memory that they inherit, so every group must have all of them.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstring>
#include <deque>
#include <mutex>
#include <new>
#include <stdexcept>
#include <thread>
#include <vector>

#include "cohort/accelerator.hpp"
#include "cohort/dist_model.hpp"
#include "torch/deferred/device.hpp"

namespace cohort::test::deferred {

inline constexpr int memory_kind = 77;
inline constexpr int dlpack_type = 12;  // kDLExtDev

/// Memory that is never freed, since a task may still use it.
inline void* new_memory(std::size_t bytes) {
  struct alignas(64) Line {
    std::array<std::byte, 64> bytes;
  };
  static std::mutex mutex;
  static auto* const blocks = new std::deque<std::vector<Line>>;
  const std::lock_guard lock(mutex);
  return blocks->emplace_back((bytes / sizeof(Line)) + 1).data();
}

class Runtime final : public Accelerator {
 public:
  Runtime() noexcept : Accelerator("deferred", memory_kind, dlpack_type) {}

  int count() override { return 1; }
  void* create(int /*device*/, cohort_resource resource, std::size_t bytes) override {
    if (resource == COHORT_RESOURCE_STREAM) return Machine::get().new_stream();
    return resource == COHORT_RESOURCE_EVENT ? new Event : new_memory(bytes);
  }
  void destroy(int /*device*/, cohort_resource resource, void* handle) noexcept override {
    if (resource == COHORT_RESOURCE_EVENT) delete static_cast<Event*>(handle);
  }
  void copy(int /*device*/, void* to, const void* from, std::size_t bytes,
            cohort_direction /*direction*/, void* stream) override {
    Machine::get().enqueue(stream, [=] { std::memmove(to, from, bytes); });
  }
  void record(int /*device*/, void* event, void* stream) override {
    *static_cast<Event*>(event) = Machine::get().record(stream);
  }
  void order(int /*device*/, void* event, void* stream) override {
    Machine::get().order(*static_cast<Event*>(event), stream);
  }
  bool test(int /*device*/, void* event) override {
    return Machine::get().has_passed(*static_cast<Event*>(event));
  }
  void describe_stream(int /*device*/, void* stream, cohort_stream_facts& facts) override {
    facts.capture = Machine::get().capture_of(stream);
  }
};

class Backend final : public DistModel {
 public:
  /// The operations that this process has given to the backend.
  static inline std::vector<Operation> submitted;

  /// Registers the backend for the next job, whose ranks are yet to be forked.
  static void prepare_job() {
    static void* const memory = [] {
      const cohort_plugin table = make_plugin<Backend>("deferred");
      cohort_text error{};
      if (cohort_register_plugin(&table, &error) != COHORT_PLUGIN_OK)
        throw std::runtime_error(error.text);
      return ::mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1,
                    0);
    }();
    if (memory == MAP_FAILED) throw std::bad_alloc();
    board = new (memory) Board;
  }

  static BackendFacts probe() {
    static const Runtime* const runtime = new Runtime;
    BackendFacts facts;
    facts.accelerator = &runtime->table();
    return facts;
  }

  explicit Backend(const Host& host) : host_(host) {}

  [[nodiscard]] int get_rank() const override { return host_.rank(); }
  [[nodiscard]] int get_local_rank() const override { return host_.local_rank(); }
  [[nodiscard]] int get_world_size() const override { return host_.world_size(); }
  [[nodiscard]] bool reduces(DataType type, Op op) const override {
    return (type == DataType::float32 || type == DataType::float64) && op <= Op::avg;
  }
  void capabilities(cohort_capabilities& capabilities) const override {
    capabilities.flags = COHORT_TAKES_DEVICE_MEMORY | COHORT_STREAM_ORDERED | COHORT_JOINS_GRAPHS;
  }

  void all_reduce(const Call& call) override { enqueue_sum(call, 0); }
  void reduce_scatter(const Call& call) override { enqueue_sum(call, own_start(call)); }
  void reduce_scatter_v(const Call& call) override { enqueue_sum(call, own_start(call)); }
  void all_gather(const Call& call) override { enqueue_gather(call, 0); }
  void all_gather_v(const Call& call) override { enqueue_gather(call, 0); }
  void all_to_all(const Call& call) override { enqueue_gather(call, own_start(call)); }
  void broadcast(const Call& call) override {
    enqueue(call, [out = call.output(), root = call.root()] {
      std::memcpy(out.data(), board->inputs.at(root).data(), out.size_bytes());
    });
  }
  void barrier(const Call& /*call*/) override { throw std::logic_error("a barrier on the device"); }
  void finalize() override {}
  void abort() noexcept override { board->is_aborted = true; }

  void* request_for(const Call& call) override {
    return new Event(Machine::get().record(call.stream()));
  }
  bool request_test(void* request) override {
    return Machine::get().has_passed(*static_cast<Event*>(request));
  }
  void request_order(void* request, void* stream) override {
    Machine::get().order(*static_cast<Event*>(request), stream);
  }
  void request_free(void* request) noexcept override { delete static_cast<Event*>(request); }

 private:
  struct Board {
    std::atomic<int> arrivals = 0;
    std::atomic<bool> is_aborted = false;
    alignas(64) std::array<std::array<std::byte, 5 << 20>, 3> inputs;
  };
  static inline Board* board = nullptr;

  static void meet(int ranks) {
    const int all_here = (board->arrivals++ / ranks * ranks) + ranks;
    while (board->arrivals < all_here) {
      if (board->is_aborted) throw std::runtime_error("the job has failed");
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  }

  // Where this rank's block starts in each rank's input, in elements.
  [[nodiscard]] std::size_t own_start(const Call& call) const {
    std::size_t start = 0;
    for (int rank = 0; rank < get_rank(); ++rank) start += call.input_count(rank);
    return start;
  }

  // Enqueues a task that shows this rank's input to the others, and runs `combine` on all inputs.
  void enqueue(const Call& call, const Task& combine) const {
    if (call.input().size_bytes() > board->inputs[0].size()) throw std::length_error("too long");
    submitted.push_back(static_cast<Operation>(call.raw().operation));
    Machine::get().enqueue(
        call.stream(), [in = call.input(), rank = get_rank(), ranks = get_world_size(), combine] {
          std::copy_n(static_cast<const std::byte*>(in.data()), in.size_bytes(),
                      board->inputs.at(rank).data());
          meet(ranks);
          combine();
          meet(ranks);
        });
  }

  void enqueue_gather(const Call& call, std::size_t start) const {
    std::vector<std::size_t> lengths(get_world_size());
    for (int rank = 0; rank < get_world_size(); ++rank) lengths[rank] = call.output_count(rank);
    enqueue(call, [out = call.output(), lengths, start] {
      auto* next = static_cast<std::byte*>(out.data());
      for (std::size_t rank = 0; rank < lengths.size(); ++rank) {
        next = std::copy_n(board->inputs.at(rank).data() + start, lengths[rank], next);
      }
    });
  }

  void enqueue_sum(const Call& call, std::size_t start) const {
    const int divisor = call.op() == Op::avg ? get_world_size() : 1;
    enqueue(call, [out = call.output(), ranks = get_world_size(), start, divisor] {
      const auto add_up = [&]<class T>(T* result) {
        for (std::size_t i = 0; i < out.count(); ++i) {
          T sum = 0;
          for (int rank = 0; rank < ranks; ++rank)
            sum += reinterpret_cast<const T*>(board->inputs.at(rank).data())[start + i];
          result[i] = sum / divisor;
        }
      };
      out.type() == DataType::float32 ? add_up(static_cast<float*>(out.data()))
                                      : add_up(static_cast<double*>(out.data()));
    });
  }

  Host host_;
};

}  // namespace cohort::test::deferred
