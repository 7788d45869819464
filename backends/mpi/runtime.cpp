#include "backends/mpi/runtime.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <thread>
#include <utility>

#include "backends/mpi/roll_call.hpp"
#include "cohort/detail/limits.hpp"

namespace cohort::mpi {
namespace {

constexpr std::size_t op_count = COHORT_BIT_XOR + 1;
constexpr std::size_t pair_count = (COHORT_FLOAT64 + 1) * op_count;

bool started_here = false;
MPI_Comm exit_comm = MPI_COMM_NULL;  // Of all processes, for the roll call.
std::atomic<bool> calls_roll = true;
std::atomic<int> level = MPI_THREAD_SINGLE;
std::atomic<bool> has_failed = false;
std::atomic<decltype(cohort_host::reduce)> kernel = nullptr;

// Open MPI loads components that expect libmpi's symbols to be global, and plugins are loaded
// locally.
void make_library_global() {
  Dl_info info{};
  if (::dladdr(reinterpret_cast<void*>(&PMPI_Init_thread), &info) != 0) {
    ::dlopen(info.dli_fname, RTLD_NOW | RTLD_GLOBAL | RTLD_NOLOAD);
  }
}

// Over TCP, MPICH's MPI_Finalize hangs if one rank enters it while another still polls MPI: the
// first has its connections flushed, and then stops answering. So nothing that polls may come just
// before it in a job that spans nodes. Open MPI answers until all ranks are done.
constexpr bool finalize_needs_quiet = !is_open_mpi;

// Collective.
bool is_on_one_node() {
  MPI_Comm node = MPI_COMM_NULL;
  check(MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node),
        "MPI_Comm_split_type");
  int here = 0;
  int all = 0;
  MPI_Comm_size(node, &here);
  MPI_Comm_size(MPI_COMM_WORLD, &all);
  MPI_Comm_free(&node);
  return here == all;
}

// An MPI operator carries no data, so each pair has a function of its own.
template <std::size_t pair>
void apply_kernel(void* in, void* in_out, int* count, MPI_Datatype* /*type*/) {
  const std::array<const void*, 2> inputs{in, in_out};
  kernel.load()(&in_out, 1, inputs.data(), inputs.size(), *count, pair / op_count, pair % op_count);
}

template <std::size_t... pair>
constexpr std::array<MPI_User_function*, pair_count> kernel_functions(
    std::index_sequence<pair...> /*all*/) {
  return {apply_kernel<pair>...};
}

MPI_Op kernel_op(DataType type, Op op) {
  static constexpr auto functions = kernel_functions(std::make_index_sequence<pair_count>());
  static std::array<std::once_flag, pair_count> made;
  static std::array<MPI_Op, pair_count> ops;
  const std::size_t pair =
      (static_cast<std::size_t>(type) * op_count) + static_cast<std::size_t>(op);
  std::call_once(made.at(pair),
                 [&] { check(MPI_Op_create(functions[pair], 1, &ops[pair]), "MPI_Op_create"); });
  return ops[pair];
}

// Only the fixed-width names: Open MPI 4.1 compares MPI_UNSIGNED_LONG as signed.
MPI_Datatype datatype_of(DataType type) {
  switch (type) {
    case DataType::int32:
      return MPI_INT32_T;
    case DataType::uint32:
      return MPI_UINT32_T;
    case DataType::int64:
      return MPI_INT64_T;
    case DataType::uint64:
      return MPI_UINT64_T;
    case DataType::float32:
      return MPI_FLOAT;
    case DataType::float64:
      return MPI_DOUBLE;
    default:
      return size_of(type) == 1 ? MPI_UINT8_T : MPI_UINT16_T;
  }
}

// Never destroyed: it is used while the process exits.
RollCall& roll_call() {
  static auto* const instance = new RollCall;
  return *instance;
}

bool may_call_mpi() {
  int is_main = 0;
  return level >= MPI_THREAD_SERIALIZED ||
         (MPI_Is_thread_main(&is_main) == MPI_SUCCESS && is_main != 0);
}

}  // namespace

void check(int code, const char* call) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  throw std::runtime_error(std::string(call) + " failed: " + text.data());
}

std::string library_version() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  std::string version = text.data();
  version.resize(std::min(version.find_first_of(",\n"), version.size()));
  std::replace(version.begin(), version.end(), '\t', ' ');
  const auto are_blank = [](char left, char right) { return left == ' ' && right == ' '; };
  version.erase(std::unique(version.begin(), version.end(), are_blank), version.end());
  return version;
}

bool has_started() {
  int started = 0;
  MPI_Initialized(&started);
  return started != 0;
}

void start(const Host& host) {
  kernel = host.raw().reduce;
  int finalized = 0;
  MPI_Finalized(&finalized);
  if (finalized != 0)
    throw std::runtime_error("MPI has been finalized, and starts only once per process");
  int provided = MPI_THREAD_SINGLE;
  if (has_started()) {
    check(MPI_Query_thread(&provided), "MPI_Query_thread");
  } else {
    make_library_global();
    if (const std::string limits = detail::name_limits_near_mpi(1); !limits.empty()) {
      host.log(COHORT_LOG_WARNING, limits);
    }
    // Without a launcher, Open MPI 4 would start a daemon, and fail where there is no ssh.
    constexpr const char* isolated = "OMPI_MCA_ess_singleton_isolated";
    const bool is_alone = host.world_size() == 1 && std::getenv(isolated) == nullptr;
    if (is_alone) ::setenv(isolated, "1", 0);
    const int code = MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided);
    if (is_alone) ::unsetenv(isolated);
    check(code, "MPI_Init_thread");
    started_here = true;
    check(MPI_Comm_dup(MPI_COMM_WORLD, &exit_comm), "MPI_Comm_dup");
    MPI_Comm_set_errhandler(exit_comm, MPI_ERRORS_RETURN);
    calls_roll = !finalize_needs_quiet || is_on_one_node();
  }
  level = provided;
  if (may_call_mpi()) return;
  throw std::runtime_error(
      "MPI was started below MPI_THREAD_SERIALIZED, so only the thread that started it may open a "
      "scope; start it with MPI_Init_thread and MPI_THREAD_MULTIPLE");
}

void stop() noexcept {
  int finalized = 0;
  if (!started_here || MPI_Finalized(&finalized) != MPI_SUCCESS || finalized != 0) return;
  std::fflush(nullptr);
  // Open MPI's mpirun can deadlock if a job is aborted while some rank is in MPI_Finalize. Core
  // enforces the deadline of a job that has not failed.
  using Clock = std::chrono::steady_clock;
  const auto deadline =
      has_failed ? Clock::now() + std::chrono::seconds(10) : Clock::time_point::max();
  if (calls_roll || has_failed) {
    if (!roll_call().run(exit_comm, deadline)) {
      std::fputs("cohort: the job has failed on other ranks, so MPI cannot be finalized\n", stderr);
      ::_exit(1);
    }
    if (finalize_needs_quiet) std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  MPI_Finalize();
}

std::vector<int> missing_at_exit() { return calls_roll ? roll_call().missing() : std::vector{-1}; }

void note_failure() noexcept { has_failed = true; }

int thread_level() noexcept { return level; }

void free_communicator(MPI_Comm comm) {
  static auto* const waiting = new std::vector<MPI_Comm>;  // Scopes may end as the process exits.
  int finalized = 0;
  if (MPI_Finalized(&finalized) != MPI_SUCCESS || finalized != 0) return;
  if (level < MPI_THREAD_SERIALIZED) {
    if (!may_call_mpi()) return waiting->push_back(comm);
    for (MPI_Comm& earlier : std::exchange(*waiting, {})) MPI_Comm_free(&earlier);
  }
  MPI_Comm_free(&comm);
}

bool is_cuda_aware() {
  // Open MPI and MPICH declare it in different headers, and older releases lack it.
  const auto query = reinterpret_cast<int (*)()>(::dlsym(RTLD_DEFAULT, "MPIX_Query_cuda_support"));
  return query != nullptr && query() != 0;
}

void copy(ConstBuffer from, void* to) {
  if (from.count() == 0 || from.data() == to) return;
  if (from.device().kind == Device::Kind::cpu) {
    std::memmove(to, from.data(), from.size_bytes());
    return;
  }
  const int bytes = static_cast<int>(from.size_bytes());
  // Communicators on different threads may do this at once, and must not swap their messages.
  static std::mutex self;
  const std::lock_guard lock(self);
  check(MPI_Sendrecv(from.data(), bytes, MPI_BYTE, 0, 0, to, bytes, MPI_BYTE, 0, 0, MPI_COMM_SELF,
                     MPI_STATUS_IGNORE),
        "MPI_Sendrecv");
}

// MPI's own operators serve only where they are right: Open MPI saturates 8- and 16-bit sums in its
// vector code, and lets the order of the operands decide about NaN in min and max. MPICH 4.0
// compares unsigned integers as signed.
Arithmetic arithmetic_for(DataType type, Op op) {
  const bool orders = op == Op::min || op == Op::max;
  const bool is_unsigned = type == DataType::uint32 || type == DataType::uint64;
  if (size_of(type) < 4 || (orders && (is_floating(type) || is_unsigned)))
    return {datatype_of(type), kernel_op(type, op)};
  const std::array<MPI_Op, op_count> ops{MPI_SUM, MPI_OP_NULL, MPI_PROD, MPI_MIN,
                                         MPI_MAX, MPI_BAND,    MPI_BOR,  MPI_BXOR};
  return {datatype_of(type), ops.at(static_cast<std::size_t>(op))};
}

}  // namespace cohort::mpi
