// cohort.h on top of the C++ API.
#include <cxxabi.h>
#include <fmt/format.h>

#include <functional>
#include <limits>

#include "cohort/cohort.h"
#include "cohort/detail/per_thread.hpp"
#include "cohort/parallel.hpp"
#include "cohort/world.hpp"
#include "group/access.hpp"
#include "os/text.hpp"

struct cohort_group {
  cohort::Communicator comm;
};

namespace cohort::detail {
namespace {

struct LastError {
  std::string message;
  int rank = -1;
};
LastError& last_error() { return cohort::detail::per_thread<LastError>(); }

// A C caller cannot pass its file and line, and this file's would mislead.
const CallOptions from_c{.file = "a call from C", .line = 0};

int keep_error(int status, const Error& error) {
  last_error() = {error.what(), error.rank()};
  return status;
}

int attempt(const std::function<void()>& fn) try {
  fn();
  return COHORT_OK;
} catch (const MismatchError& error) {
  return keep_error(COHORT_ERROR_MISMATCH, error);
} catch (const PeerError& error) {
  return keep_error(COHORT_ERROR_PEER, error);
} catch (const TimeoutError& error) {
  return keep_error(COHORT_ERROR_TIMEOUT, error);
} catch (const SpawnError& error) {
  return keep_error(COHORT_ERROR_SPAWN, error);
} catch (const Error& error) {
  return keep_error(COHORT_ERROR, error);
} catch (const abi::__forced_unwind&) {
  throw;  // The thread was cancelled.
} catch (...) {
  return keep_error(COHORT_ERROR, Error(text_of(std::current_exception())));
}

template <class Fn>
int attempt_on(const cohort_group* group, const Fn& fn) {
  return attempt([&] { fn(group != nullptr ? group->comm : current()); });
}

int query(const cohort_group* group, int (Communicator::*getter)() const) {
  int value = -1;
  attempt_on(group, [&](const Communicator& comm) { value = (comm.*getter)(); });
  return value;
}

template <class T>
T* required(T* pointer, const char* name) {
  if (pointer == nullptr) throw Error(fmt::format("the argument {} is NULL", name));
  return pointer;
}

Options options_of(const char* const* settings) {
  Options options;
  for (; settings != nullptr && *settings != nullptr; ++settings) {
    const std::string setting = *settings;
    const std::size_t equals = setting.find('=');
    if (equals == std::string::npos) {
      throw Error(fmt::format("the setting {} is not of the form name=value", quote(setting)));
    }
    options.settings[setting.substr(0, equals)] = setting.substr(equals + 1);
  }
  return options;
}

Op op_of(int op) {
  if (op < COHORT_SUM || op > COHORT_BIT_XOR) throw Error(fmt::format("{} is not a cohort_op", op));
  return static_cast<Op>(op);
}

Buffer view(const void* data, std::size_t count, int type, int blocks = 1) {
  if (type < COHORT_BYTE || type > COHORT_FLOAT64) {
    throw Error(fmt::format("{} is not a cohort_type", type));
  }
  const auto element = static_cast<DataType>(type);
  if (count > std::numeric_limits<std::ptrdiff_t>::max() / size_of(element) / blocks) {
    throw Error(fmt::format("a count of {} is more than memory can hold", count));
  }
  return {const_cast<void*>(data), count * blocks, element};
}

// `count` is that of one block. A buffer that the operation splits holds a block for each rank.
int run_collective(const cohort_group* group, Operation operation, const void* in, void* out,
                   std::size_t count, int type, int op = COHORT_SUM, int root = -1) {
  return attempt_on(group, [&](const Communicator& comm) {
    const OperationTraits& traits = traits_of(operation);
    const int ranks = comm.get_world_size();
    Access::group(comm).call(
        {operation, from_c, view(in, count, type, traits.splits_input ? ranks : 1),
         view(out, count, type, traits.splits_output ? ranks : 1), op_of(op), root});
  });
}

}  // namespace
}  // namespace cohort::detail

using cohort::Communicator;
using cohort::Operation;
using namespace cohort::detail;

const char* cohort_last_error() { return last_error().message.c_str(); }
int cohort_last_error_rank() { return last_error().rank; }

int cohort_initialize(const char* backend, const char* const* settings) {
  return attempt([&] { cohort::initialize(required(backend, "backend"), options_of(settings)); });
}

int cohort_finalize() { return attempt(cohort::finalize); }
int cohort_is_initialized() { return cohort::is_initialized() ? 1 : 0; }

int cohort_spawn(const char* backend, int nproc, const char* const* settings,
                 int (*worker)(int local_rank, void* argument), void* argument) {
  return attempt([&] {
    required(worker, "worker");
    cohort::Options options = options_of(settings);
    options.nproc_per_node = nproc;
    const auto body = [&](int local_rank) {
      last_error() = {};
      const int status = worker(local_rank, argument);
      if (status == 0) return;
      const std::string& cause = last_error().message;
      throw std::runtime_error(fmt::format("the worker returned {}{}{}", status,
                                           cause.empty() ? "" : " after this error: ", cause));
    };
    cohort::spawn(required(backend, "backend"), body, options);
  });
}

int cohort_split(const cohort_group* group, int color, int key, cohort_group** made) {
  return attempt_on(group, [&](const Communicator& comm) {
    *required(made, "made") = nullptr;
    // An empty result would be NULL, which means the world.
    if (color < 0) throw cohort::Error(fmt::format("the colour {} is negative", color));
    *made = new cohort_group{comm.split(color, key, from_c).value()};
  });
}

void cohort_group_free(cohort_group* group) { delete group; }

int cohort_get_rank(const cohort_group* group) { return query(group, &Communicator::get_rank); }

int cohort_get_local_rank(const cohort_group* group) {
  return query(group, &Communicator::get_local_rank);
}

int cohort_get_world_size(const cohort_group* group) {
  return query(group, &Communicator::get_world_size);
}

int cohort_barrier(const cohort_group* group) {
  return attempt_on(group, [](const Communicator& comm) { comm.barrier(from_c); });
}

int cohort_all_reduce(const cohort_group* group, const void* in, void* out, size_t count, int type,
                      int op) {
  return run_collective(group, Operation::all_reduce, in, out, count, type, op);
}

int cohort_reduce(const cohort_group* group, const void* in, void* out, size_t count, int type,
                  int op, int root) {
  return run_collective(group, Operation::reduce, in, out, count, type, op, root);
}

int cohort_broadcast(const cohort_group* group, void* data, size_t count, int type, int root) {
  return run_collective(group, Operation::broadcast, data, data, count, type, COHORT_SUM, root);
}

int cohort_all_gather(const cohort_group* group, const void* in, void* out, size_t count,
                      int type) {
  return run_collective(group, Operation::all_gather, in, out, count, type);
}

int cohort_gather(const cohort_group* group, const void* in, void* out, size_t count, int type,
                  int root) {
  return run_collective(group, Operation::gather, in, out, count, type, COHORT_SUM, root);
}

int cohort_scatter(const cohort_group* group, const void* in, void* out, size_t count, int type,
                   int root) {
  return run_collective(group, Operation::scatter, in, out, count, type, COHORT_SUM, root);
}

int cohort_reduce_scatter(const cohort_group* group, const void* in, void* out, size_t count,
                          int type, int op) {
  return run_collective(group, Operation::reduce_scatter, in, out, count, type, op);
}

int cohort_all_to_all(const cohort_group* group, const void* in, void* out, size_t count,
                      int type) {
  return run_collective(group, Operation::all_to_all, in, out, count, type);
}

int cohort_send(const cohort_group* group, const void* in, size_t count, int type,
                int destination) {
  return attempt_on(group, [&](const Communicator& comm) {
    comm.send(view(in, count, type), destination, from_c);
  });
}

int cohort_recv(const cohort_group* group, void* out, size_t count, int type, int source) {
  return attempt_on(
      group, [&](const Communicator& comm) { comm.recv(view(out, count, type), source, from_c); });
}

int cohort_send_recv(const cohort_group* group, const void* in, size_t in_count, int destination,
                     void* out, size_t out_count, int source, int type) {
  return attempt_on(group, [&](const Communicator& comm) {
    comm.send_recv(view(in, in_count, type), destination, view(out, out_count, type), source,
                   from_c);
  });
}
