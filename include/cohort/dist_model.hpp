// The class that a backend author derives from. docs/writing-a-backend.md is the guide, and
// plugin.h is the contract. "Core" is libcohort, which loads the backend.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "cohort/detail/guarded.hpp"
#include "cohort/host.hpp"

namespace cohort {

/// What core needs to know about a backend before it makes an instance; see `cohort_facts`.
struct BackendFacts {
  std::string version{};    ///< The version of the library that the backend uses.
  std::uint32_t flags = 0;  ///< `cohort_backend_flag` bits.
  int priority = 0;         ///< "auto" chooses the highest priority, and never 0.
  /// The names of its own settings, separated by spaces. It must be a string literal.
  const char* settings = nullptr;
  int local_rank_limit = 0;  ///< "auto" skips it on a node with more ranks; 0 for no limit.
  /// Its kind of device, as from `Accelerator::table()`; null for CUDA.
  const cohort_accelerator* accelerator = nullptr;
};

/// One communicator on one backend. Core makes an instance for the world and one for each group,
/// through a constructor that takes `const Host&`. Report failures by throwing `std::exception`.
class DistModel {
 public:
  DistModel() = default;
  DistModel(const DistModel&) = delete;
  DistModel& operator=(const DistModel&) = delete;
  /// Must not wait for other ranks.
  virtual ~DistModel() = default;

  // The seven mandatory methods.

  /// This process's rank. It must equal `Host::rank()`, unless the backend has `COHORT_OWN_WORLD`.
  [[nodiscard]] virtual int get_rank() const = 0;
  /// Its index among the ranks on its node.
  [[nodiscard]] virtual int get_local_rank() const = 0;
  /// The number of ranks.
  [[nodiscard]] virtual int get_world_size() const = 0;
  /// Collective. Gets only the types and operators for which `reduces` is true.
  virtual void all_reduce(const Call& call) = 0;
  /// Collective. Gets bytes, and puts the ranks' blocks in rank order.
  virtual void all_gather(const Call& call) = 0;
  /// Collective. Returns once every rank has entered it.
  virtual void barrier(const Call& call) = 0;
  /// Ends the communicator in an orderly way, before the destructor. It is skipped once the job has
  /// failed.
  virtual void finalize() = 0;

  // Override these operations if the transport has them, and make the overrides public. Core
  // derives the collectives that are missing. Without `send` and `recv`, it refuses point-to-point
  // calls.

  virtual void broadcast(const Call& /*call*/) { throw_unsupported(); }
  virtual void reduce(const Call& /*call*/) { throw_unsupported(); }
  virtual void gather(const Call& /*call*/) { throw_unsupported(); }
  virtual void scatter(const Call& /*call*/) { throw_unsupported(); }
  virtual void reduce_scatter(const Call& /*call*/) { throw_unsupported(); }
  virtual void all_to_all(const Call& /*call*/) { throw_unsupported(); }
  virtual void all_gather_v(const Call& /*call*/) { throw_unsupported(); }
  virtual void gather_v(const Call& /*call*/) { throw_unsupported(); }
  virtual void scatter_v(const Call& /*call*/) { throw_unsupported(); }
  virtual void reduce_scatter_v(const Call& /*call*/) { throw_unsupported(); }
  virtual void all_to_all_v(const Call& /*call*/) { throw_unsupported(); }
  virtual void send(const Call& /*call*/) { throw_unsupported(); }
  virtual void recv(const Call& /*call*/) { throw_unsupported(); }
  /// See `COHORT_EXCHANGE` in plugin.h.
  virtual void exchange(const Call& /*call*/) { throw_unsupported(); }

  // These hooks are optional. plugin.h specifies them, mostly under the same names in
  // `cohort_plugin`.

  /// Whether the backend can reduce this type with this operator. Core derives the other pairs.
  [[nodiscard]] virtual bool reduces(DataType type, Op op) const {
    return type == DataType::float32 && op == Op::sum;
  }
  /// Sets flags and limits. The operations and reductions are already filled in.
  virtual void capabilities(cohort_capabilities& /*capabilities*/) const {}
  /// Called from another thread to make the calls in progress fail.
  virtual void abort() noexcept {}
  /// Collective. Returns zeroed memory for `cohort::allocate`, aligned to 64 bytes. The deleter may
  /// run after this instance is gone.
  virtual std::shared_ptr<void> allocate(std::size_t /*bytes*/) { throw_unsupported(); }
  /// The same for `cohort::allocate_device`: memory of this instance's device, which core zeroes.
  virtual std::shared_ptr<void> allocate_device(std::size_t /*bytes*/) { throw_unsupported(); }
  /// Called on a rank that is in none of the groups that are being made from this instance.
  virtual void skip_group() {}

  /// Advances a send or recv without waiting, and returns whether it has ended. It raises `moved`,
  /// which is 0 at first, whenever it gets further, and throws after `abort`. Override it together
  /// with the next, and with `send` and `recv`, which still serve blocking calls.
  virtual bool advance_transfer(const Call& /*call*/, std::uint64_t& /*moved*/) {
    throw_unsupported();
  }
  /// Calls `has_advanced` until it returns true, and may sleep while no transfer could advance. It
  /// may return early, and leaves any error for `advance_transfer` to throw.
  virtual void await_transfers(const std::function<bool()>& /*has_advanced*/) noexcept {}

  /// For a stream-ordered backend: enqueues the calls so that they advance together, usually by
  /// calling `dispatch` for each between the library's group start and group end.
  virtual void submit_batch(std::span<const Call> /*calls*/) { throw_unsupported(); }
  /// Calls the method for the call's operation.
  void dispatch(const Call& call);

  /// Throws if a stream-ordered operation has failed in the background.
  virtual void poll() {}
  /// Returns a handle, called a request, for the stream-ordered call that was just enqueued. Core
  /// passes it to the three methods below.
  virtual void* request_for(const Call& /*call*/) { return nullptr; }
  /// Whether the request has finished.
  virtual bool request_test(void* /*request*/) { return true; }
  /// Makes later work on `stream` run after the request.
  virtual void request_order(void* /*request*/, void* /*stream*/) {}
  /// Frees the request, which core no longer uses.
  virtual void request_free(void* /*request*/) noexcept {}

  // To replace one of these static hooks, declare a function of the same name in the subclass.

  /// Describes the backend, or throws if it cannot run on this node. It must not start anything
  /// that a fork would break.
  static BackendFacts probe() { return {}; }
  /// With `COHORT_OWN_WORLD`: the command that starts `nproc` copies of a program. Core appends the
  /// program.
  static std::vector<std::string> launch_command(int /*nproc*/) { return {}; }
  /// Called once as the process exits with status 0.
  static void at_exit() noexcept {}
  /// If `at_exit` waits for all ranks, another thread calls this to name the ranks that have not
  /// arrived, in a warning and in the error at the timeout. One waiting rank returns them, and the
  /// others return none. If no rank can know them, each returns `{-1}`.
  static std::vector<int> missing_at_exit() { return {}; }

 private:
  [[noreturn]] static void throw_unsupported() {
    throw std::logic_error("the backend lacks this operation");
  }
};

}  // namespace cohort

#include "cohort/detail/plugin_adapter.hpp"

/// Exports `Class` as the backend `name`. Write it once, at global scope, in libcohort_<name>.so.
#define COHORT_EXPORT_BACKEND(name, Class)                               \
  extern "C" COHORT_API const cohort_plugin* cohort_plugin_entry() {     \
    static const cohort_plugin table = cohort::make_plugin<Class>(name); \
    return &table;                                                       \
  }
