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

#include "backends/mpi/exit_barrier.hpp"
#include "cohort/detail/limits.hpp"

namespace cohort::mpi {
namespace {

constexpr std::size_t op_count = COHORT_BIT_XOR + 1;
constexpr std::size_t pair_count = (COHORT_FLOAT64 + 1) * op_count;

bool was_started_by_cohort = false;
MPI_Comm exit_comm = MPI_COMM_NULL;  // A duplicate of MPI_COMM_WORLD, for the exit barrier.
std::atomic<bool> uses_exit_barrier = true;
std::atomic<int> provided_level = MPI_THREAD_SINGLE;
std::atomic<bool> has_failed = false;
std::atomic<decltype(cohort_host::reduce)> reduce_kernel = nullptr;

// Open MPI loads components that expect libmpi's symbols to be global, and plugins are loaded
// locally.
void make_library_global() {
  if (const char* path = library_path()) ::dlopen(path, RTLD_NOW | RTLD_GLOBAL | RTLD_NOLOAD);
}

// Over TCP, MPICH's MPI_Finalize hangs if one rank enters it while another still polls MPI: the
// first rank flushes its connections and then stops answering. The exit barrier polls, so with
// MPICH a job that spans nodes skips it unless the job has failed. Open MPI keeps answering until
// all ranks are done.
constexpr bool finalize_hangs_after_polling = !has_open_mpi_abi;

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

// A user-defined MPI operator gets no context pointer, so each pair of a type and an operator needs
// a function of its own. `pair` is type * op_count + op.
template <std::size_t pair>
void apply_kernel(void* in, void* in_out, int* count, MPI_Datatype* /*type*/) {
  const std::array<const void*, 2> inputs{in, in_out};
  reduce_kernel.load()(&in_out, 1, inputs.data(), inputs.size(), *count, pair / op_count,
                       pair % op_count);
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

// This uses only the fixed-width datatypes, because Open MPI 4.1 compares MPI_UNSIGNED_LONG as
// signed. Types of 8 and 16 bits are reduced by cohort's kernels, so MPI needs only their size.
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

// The barrier is never destroyed, because it is used while the process exits.
ExitBarrier& exit_barrier() {
  static auto* const instance = new ExitBarrier;
  return *instance;
}

bool may_call_mpi() {
  int is_main = 0;
  return provided_level >= MPI_THREAD_SERIALIZED ||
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

// MPI has no call that identifies its vendor, so this is read from the version's text.
Vendor loaded_vendor() {
  const std::string version = library_version();
  if (version.starts_with("Open MPI")) return Vendor::open_mpi;
  if (version.find("CRAY") != std::string::npos) return Vendor::cray;
  return version.starts_with("Intel") ? Vendor::intel : Vendor::mpich;
}

const char* library_path() {
  Dl_info info{};
  // A profiler may replace the MPI_ functions, but the PMPI_ ones are always the library's own.
  return ::dladdr(reinterpret_cast<void*>(&PMPI_Init_thread), &info) != 0 ? info.dli_fname
                                                                          : nullptr;
}

bool has_started() {
  int started = 0;
  MPI_Initialized(&started);
  return started != 0;
}

void start(const Host& host) {
  reduce_kernel = host.raw().reduce;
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
    was_started_by_cohort = true;
    check(MPI_Comm_dup(MPI_COMM_WORLD, &exit_comm), "MPI_Comm_dup");
    MPI_Comm_set_errhandler(exit_comm, MPI_ERRORS_RETURN);
    uses_exit_barrier = !finalize_hangs_after_polling || is_on_one_node();
  }
  provided_level = provided;
  if (may_call_mpi()) return;
  throw std::runtime_error(
      "MPI was started below MPI_THREAD_SERIALIZED, so only the thread that started it may open a "
      "scope; start it with MPI_Init_thread and MPI_THREAD_MULTIPLE");
}

void stop() noexcept {
  int finalized = 0;
  if (!was_started_by_cohort || MPI_Finalized(&finalized) != MPI_SUCCESS || finalized != 0) return;
  std::fflush(nullptr);
  // Open MPI's mpirun can deadlock if a job is aborted while some rank is in MPI_Finalize, so no
  // rank enters it before all have arrived. If the job has not failed, core enforces the timeout.
  using Clock = std::chrono::steady_clock;
  const auto deadline =
      has_failed ? Clock::now() + std::chrono::seconds(10) : Clock::time_point::max();
  if (uses_exit_barrier || has_failed) {
    if (!exit_barrier().run(exit_comm, deadline)) {
      std::fputs("cohort: the job has failed on other ranks, so MPI cannot be finalized\n", stderr);
      ::_exit(1);
    }
    if (finalize_hangs_after_polling) std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  MPI_Finalize();
}

std::vector<int> missing_at_exit() {
  return uses_exit_barrier ? exit_barrier().missing() : std::vector{-1};
}

void note_failure() noexcept { has_failed = true; }

int thread_level() noexcept { return provided_level; }

void free_communicator(MPI_Comm comm) {
  // The list is never destroyed, because a scope may end while the process exits.
  static auto* const deferred = new std::vector<MPI_Comm>;
  int finalized = 0;
  if (MPI_Finalized(&finalized) != MPI_SUCCESS || finalized != 0) return;
  if (provided_level < MPI_THREAD_SERIALIZED) {
    if (!may_call_mpi()) return deferred->push_back(comm);
    for (MPI_Comm& earlier : std::exchange(*deferred, {})) MPI_Comm_free(&earlier);
  }
  MPI_Comm_free(&comm);
}

bool is_cuda_aware() {
  // Open MPI and MPICH declare this function in different headers, and older releases lack it.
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
  // The plugin does not link CUDA, so MPI copies GPU memory, as a message to this rank itself. The
  // lock keeps two threads from receiving each other's message.
  static std::mutex self;
  const std::lock_guard lock(self);
  check(MPI_Sendrecv(from.data(), bytes, MPI_BYTE, 0, 0, to, bytes, MPI_BYTE, 0, 0, MPI_COMM_SELF,
                     MPI_STATUS_IGNORE),
        "MPI_Sendrecv");
}

// MPI's own operators are used only where they give the right result, and cohort's kernels
// elsewhere. Open MPI saturates 8- and 16-bit sums in its vector code, and whether its min and max
// return NaN depends on the order of the operands. MPICH 4.0 compares unsigned integers as signed.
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
