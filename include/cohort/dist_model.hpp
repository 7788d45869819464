// What a backend author subclasses. docs/writing-a-backend.md is the guide; plugin.h is the
// contract.
#pragma once

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "cohort/host.hpp"

namespace cohort {

/// What holds for a backend before any instance exists; see `cohort_facts`.
struct BackendFacts {
  std::string version{};           ///< Of the library behind it.
  std::uint32_t flags = 0;         ///< `cohort_backend_flag` bits.
  int priority = 0;                ///< "auto" takes the highest, and never 0.
  const char* settings = nullptr;  ///< Its own settings' names, in one literal with spaces.
  int local_rank_limit = 0;        ///< "auto" passes it over on a node with more ranks; 0 for none.
};

/// Thrown by a backend that declares `COHORT_CHECKS_SIGNATURES` when the ranks' signatures differ.
class SignatureMismatch : public std::exception {};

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

  /// This process's rank. It must be the host's, unless the backend has `COHORT_OWN_WORLD`.
  [[nodiscard]] virtual int get_rank() const = 0;
  /// Its index among the ranks on its node.
  [[nodiscard]] virtual int get_local_rank() const = 0;
  /// The number of ranks.
  [[nodiscard]] virtual int get_world_size() const = 0;
  /// Collective. Gets only the types and operators that `reduces` admits.
  virtual void all_reduce(const Call& call) = 0;
  /// Collective. Gets bytes, and puts the ranks' blocks in rank order.
  virtual void all_gather(const Call& call) = 0;
  /// Collective. Returns once every rank has entered it.
  virtual void barrier(const Call& call) = 0;
  /// The clean end. It is skipped once the job has failed.
  virtual void finalize() = 0;

  // Operations to override, publicly, where the transport has them. Core derives the other
  // collectives; without `send` and `recv`, point-to-point calls are refused.

  virtual void broadcast(const Call& /*call*/) { missing(); }
  virtual void reduce(const Call& /*call*/) { missing(); }
  virtual void gather(const Call& /*call*/) { missing(); }
  virtual void scatter(const Call& /*call*/) { missing(); }
  virtual void reduce_scatter(const Call& /*call*/) { missing(); }
  virtual void all_to_all(const Call& /*call*/) { missing(); }
  virtual void all_gather_v(const Call& /*call*/) { missing(); }
  virtual void gather_v(const Call& /*call*/) { missing(); }
  virtual void scatter_v(const Call& /*call*/) { missing(); }
  virtual void reduce_scatter_v(const Call& /*call*/) { missing(); }
  virtual void all_to_all_v(const Call& /*call*/) { missing(); }
  virtual void send(const Call& /*call*/) { missing(); }
  virtual void recv(const Call& /*call*/) { missing(); }
  /// See `COHORT_EXCHANGE` in plugin.h.
  virtual void exchange(const Call& /*call*/) { missing(); }

  // Further hooks. Each stands for the entry of the same name in `cohort_plugin`.

  /// Whether the reductions take this pair. Core derives the others.
  [[nodiscard]] virtual bool reduces(DataType type, Op op) const {
    return type == DataType::float32 && op == Op::sum;
  }
  /// Sets flags and limits. The operations and reductions are already filled in.
  virtual void capabilities(cohort_capabilities& /*capabilities*/) const {}
  /// Called from another thread to make the calls in progress fail.
  virtual void abort() noexcept {}
  /// Memory for `cohort::allocate`. The deleter may run after this instance is gone.
  virtual std::shared_ptr<void> allocate(std::size_t /*bytes*/) { missing(); }

  /// Throws if a stream-ordered operation has failed in the background.
  virtual void poll() {}
  /// A request for the stream-ordered call that was just enqueued.
  virtual void* request_for(const Call& /*call*/) { return nullptr; }
  /// Whether the request has finished.
  virtual bool request_test(void* /*request*/) { return true; }
  /// Makes later work on `stream` run after the request.
  virtual void request_order(void* /*request*/, void* /*stream*/) {}
  /// Core is done with the request.
  virtual void request_free(void* /*request*/) noexcept {}

  // Static hooks: declare one of the same name in the subclass.

  /// Throws if the backend cannot run on this machine.
  static BackendFacts probe() { return {}; }
  /// With `COHORT_OWN_WORLD`: what starts `nproc` copies of a program, up to the program's name.
  static std::vector<std::string> launch_command(int /*nproc*/) { return {}; }
  /// Called once as the process exits with status 0.
  static void at_exit() noexcept {}
  /// Where `at_exit` waits for all ranks: those that have not come, for the warning and the error
  /// at the timeout. Another thread calls it. One waiting rank answers, and the others return none.
  /// Where none can know, each returns `{-1}`.
  static std::vector<int> missing_at_exit() { return {}; }

 private:
  [[noreturn]] static void missing() { throw std::logic_error("the backend lacks this operation"); }
};

}  // namespace cohort

#include "cohort/detail/plugin_adapter.hpp"

/// Exports `Class` as the backend `name`. Write it once, at global scope, in libcohort_<name>.so.
#define COHORT_EXPORT_BACKEND(name, Class)                               \
  extern "C" COHORT_API const cohort_plugin* cohort_plugin_entry() {     \
    static const cohort_plugin table = cohort::make_plugin<Class>(name); \
    return &table;                                                       \
  }
