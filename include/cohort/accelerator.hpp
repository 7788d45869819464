// The class from which a backend author derives a kind of device. `cohort_accelerator` in plugin.h
// is the contract, and docs/writing-an-accelerator.md the guide.
#pragma once

#include <cstddef>

#include "cohort/detail/guarded.hpp"
#include "cohort/plugin.h"

namespace cohort {

/// The memory, streams and events of one kind of device. A backend names its `table()` in
/// `BackendFacts::accelerator`, so the object must live as long as the process. Any thread may call
/// the methods. Report failures by throwing `std::exception`.
class Accelerator {
 public:
  /// The arguments are the fields of `cohort_accelerator`. `name` must be a string literal. The
  /// constructor runs during the backend's probe, so it must not start the runtime.
  Accelerator(const char* name, int memory, int dlpack_type = 0) noexcept;
  Accelerator(const Accelerator&) = delete;
  Accelerator& operator=(const Accelerator&) = delete;
  virtual ~Accelerator() = default;

  // The seven mandatory methods.

  /// Starts the runtime, and counts this process's devices. Throws if it has none.
  virtual int count() = 0;
  /// Makes memory of `bytes`, a stream or an event.
  virtual void* create(int device, cohort_resource resource, std::size_t bytes) = 0;
  /// Frees what `create` has made. Work that is enqueued and uses it, memory too, must survive.
  virtual void destroy(int device, cohort_resource resource, void* handle) noexcept = 0;
  /// Enqueues a copy.
  virtual void copy(int device, void* to, const void* from, std::size_t bytes,
                    cohort_direction direction, void* stream) = 0;
  /// Moves the event to the present end of the stream.
  virtual void record(int device, void* event, void* stream) = 0;
  /// Makes later work on the stream wait for the event.
  virtual void order(int device, void* event, void* stream) = 0;
  /// Whether the work before the event is done. Throws if that work has failed.
  virtual bool test(int device, void* event) = 0;

  // These are optional.

  /// Makes the device current on the application's thread.
  virtual void select(int /*device*/) {}
  /// Throws for memory that is not this device's.
  virtual void check_memory(int /*device*/, const void* /*data*/) {}
  /// Fills in the facts, or throws for a stream that cannot be used.
  virtual void describe_stream(int /*device*/, void* /*stream*/, cohort_stream_facts& /*facts*/) {}

  /// The C table that calls this object.
  [[nodiscard]] const cohort_accelerator& table() const noexcept { return table_; }

 private:
  static Accelerator& self(void* context) noexcept { return *static_cast<Accelerator*>(context); }

  cohort_accelerator table_{};
};

inline Accelerator::Accelerator(const char* name, int memory, int dlpack_type) noexcept {
  using detail::guarded;
  table_.size = sizeof table_;
  table_.memory = memory;
  table_.name = name;
  table_.dlpack_type = dlpack_type;
  table_.context = this;
  table_.count = [](void* context, int* count, cohort_text* error) {
    return guarded(error, [&] { *count = self(context).count(); });
  };
  table_.create = [](void* context, int device, int resource, std::size_t bytes, void** handle,
                     cohort_text* error) {
    return guarded(error, [&] {
      *handle = self(context).create(device, static_cast<cohort_resource>(resource), bytes);
    });
  };
  table_.destroy = [](void* context, int device, int resource, void* handle) {
    self(context).destroy(device, static_cast<cohort_resource>(resource), handle);
  };
  table_.copy = [](void* context, int device, void* to, const void* from, std::size_t bytes,
                   int direction, void* stream, cohort_text* error) {
    return guarded(error, [&] {
      self(context).copy(device, to, from, bytes, static_cast<cohort_direction>(direction), stream);
    });
  };
  table_.record = [](void* context, int device, void* event, void* stream, cohort_text* error) {
    return guarded(error, [&] { self(context).record(device, event, stream); });
  };
  table_.order = [](void* context, int device, void* event, void* stream, cohort_text* error) {
    return guarded(error, [&] { self(context).order(device, event, stream); });
  };
  table_.test = [](void* context, int device, void* event, cohort_text* error) -> int {
    bool is_done = true;
    const int status = guarded(error, [&] { is_done = self(context).test(device, event); });
    return is_done ? status : COHORT_PLUGIN_PENDING;
  };
  table_.select = [](void* context, int device, cohort_text* error) {
    return guarded(error, [&] { self(context).select(device); });
  };
  table_.check_memory = [](void* context, int device, const void* data, cohort_text* error) {
    return guarded(error, [&] { self(context).check_memory(device, data); });
  };
  table_.describe_stream = [](void* context, int device, void* stream, cohort_stream_facts* facts,
                              cohort_text* error) {
    return guarded(error, [&] { self(context).describe_stream(device, stream, *facts); });
  };
}

}  // namespace cohort
