#include "backends/mpi/mpi_model.hpp"

#include <charconv>
#include <cstring>
#include <thread>
#include <utility>

#include "backends/mpi/launcher_check.hpp"
#include "cohort/detail/thread_flags.hpp"

namespace cohort::mpi {
namespace {

using namespace std::chrono_literals;

constexpr const char* communicator_setting = "mpi_communicator";

// MPI's counts are ints.
constexpr std::size_t max_call_bytes = 1 << 30;
// One large MPI_Allreduce takes three times as long as the same data in chunks that fit the cache.
constexpr std::size_t chunk_bytes = 1 << 20;
// With the header that core adds, an eager round's message of this size stays within what MPI's
// shared-memory transports send without a handshake.
constexpr std::size_t eager_bytes = 3 << 10;

int count_of(ConstBuffer buffer) { return static_cast<int>(buffer.count()); }
int block_of(const Call& call) { return static_cast<int>(call.block_count()); }

bool lies_in(ConstBuffer part, ConstBuffer whole) {
  const auto offset = reinterpret_cast<std::uintptr_t>(part.data()) -
                      reinterpret_cast<std::uintptr_t>(whole.data());
  return part.count() != 0 && offset < whole.size_bytes();
}

// Turns the integer that `with_mpi_communicator` (cohort/mpi.hpp) has stored back into a
// communicator.
MPI_Comm communicator_from(int handle) {
#ifdef MPI_ABI_VERSION
  return MPI_Comm_fromint(handle);
#else
  return MPI_Comm_f2c(handle);
#endif
}

// The communicator that the application has named, or else MPI_COMM_WORLD.
MPI_Comm world_for(const Host& host) {
  if (const auto text = host.setting(communicator_setting)) {
    int handle = 0;
    const char* end = text->data() + text->size();
    const bool is_number = std::from_chars(text->data(), end, handle).ptr == end;
    MPI_Comm comm = is_number ? communicator_from(handle) : MPI_COMM_NULL;
    if (comm != MPI_COMM_NULL && comm != MPI_Comm{}) return comm;
    throw std::runtime_error("mpi_communicator is not a communicator that this rank belongs to");
  }
  int size = 0;
  check(MPI_Comm_size(MPI_COMM_WORLD, &size), "MPI_Comm_size");
  require_matching_launcher(size, host.world_size());
  return MPI_COMM_WORLD;
}

}  // namespace

MpiModel::MpiModel(const Host& host) : host_(host) {
  if (const auto* parent = static_cast<const MpiModel*>(host.parent())) {
    is_polled_ = parent->is_polled_;
    const auto lock = lock_if_polled();
    MPI_Group all = MPI_GROUP_NULL;
    MPI_Group members = MPI_GROUP_NULL;
    check(MPI_Comm_group(parent->comm_, &all), "MPI_Comm_group");
    check(MPI_Group_incl(all, host.world_size(), host.parent_ranks().data(), &members),
          "MPI_Group_incl");
    const int code = MPI_Comm_create_group(parent->comm_, members, group_tag, &comm_);
    MPI_Group_free(&members);
    MPI_Group_free(&all);
    check(code, "MPI_Comm_create_group");
  } else {
    read_launcher_variables();
    start(host);
    check(MPI_Comm_dup(world_for(host), &comm_), "MPI_Comm_dup");
    // A nonblocking collective does not match a blocking one, so all ranks must choose alike.
    int lowest = thread_level();
    check(MPI_Allreduce(MPI_IN_PLACE, &lowest, 1, MPI_INT, MPI_MIN, comm_), "MPI_Allreduce");
    is_polled_ = lowest < MPI_THREAD_MULTIPLE;
  }
  const auto lock = lock_if_polled();
  MPI_Comm_set_errhandler(comm_, MPI_ERRORS_RETURN);
  MPI_Comm_rank(comm_, &rank_);
  MPI_Comm_size(comm_, &size_);
  advancing_.resize(2 * static_cast<std::size_t>(size_));
}

// After a failure the communicator is not freed: messages may still be in flight, and must not
// reach a later communicator to which MPI gives the same context id.
MpiModel::~MpiModel() {
  const auto lock = lock_if_polled();
  if (!aborted_) free_communicator(comm_);
}

std::unique_lock<std::mutex> MpiModel::lock_if_polled() const {
  static std::mutex mutex;
  return is_polled_ ? std::unique_lock(mutex) : std::unique_lock<std::mutex>();
}

BackendFacts MpiModel::probe() {
  return {.version = library_version(),
          .flags = COHORT_OWN_WORLD | (has_started() ? unsigned{COHORT_FORK_UNSAFE} : 0U),
          .priority = 5,
          .settings = communicator_setting};
}

void MpiModel::capabilities(cohort_capabilities& capabilities) const {
  if (is_cuda_aware()) capabilities.flags |= COHORT_TAKES_CUDA_MEMORY;
  if (is_polled_) capabilities.flags |= detail::needs_application_thread;
  if (thread_level() < MPI_THREAD_SERIALIZED) capabilities.flags |= detail::needs_creating_thread;
  capabilities.max_bytes = max_call_bytes;
  capabilities.reduce_piece_bytes = chunk_bytes;
  capabilities.eager_bytes = eager_bytes;
}

void MpiModel::abort() noexcept {
  aborted_ = true;
  note_failure();
}

// MPI moves a large message only while it is polled, so a wait sleeps only among small ones.
template <class Done, class AreSmall>
void MpiModel::poll_until(const Done& done, const AreSmall& are_small) {
  constexpr long polls_before_sleep = 100'000;
  for (long polls = 0; !done(); ++polls) {
    if (polls > polls_before_sleep && are_small()) {
      std::this_thread::sleep_for(50us);
    } else if (host_.crowded() || polls % 256 == 255) {
      std::this_thread::yield();
    }
  }
}

void MpiModel::wait_for(Requests& requests) {
  poll_until([&] { return test(requests); }, [&] { return requests.is_small(); });
}

void MpiModel::await_transfers(const std::function<bool()>& has_advanced) noexcept {
  poll_until(has_advanced, [this] { return large_advancing_ == 0; });
}

// MPI does not tell how far a message has come, so `moved` only says whether it has been started.
bool MpiModel::advance_transfer(const Call& call, std::uint64_t& moved) {
  std::unique_ptr<Requests>& requests =
      advancing_[call.destination() >= 0 ? 2 * call.destination() : (2 * call.source()) + 1];
  if (std::exchange(moved, 1) == 0) {
    if (requests == nullptr) requests = std::make_unique<Requests>();
    *requests = {};
    const auto lock = lock_if_polled();
    requests->start_transfer(call, message_tag, comm_);
    if (!requests->is_small()) ++large_advancing_;
  }
  if (!test(*requests)) return false;
  if (!requests->is_small()) --large_advancing_;
  return true;
}

bool MpiModel::test(Requests& requests) {
  const auto lock = lock_if_polled();
  return requests.test(aborted_.load(std::memory_order_relaxed));
}

void MpiModel::submit(const cohort_call& call, void** request) {
  if (!is_polled_) return dispatch(Call(call));
  auto requests = std::make_unique<Requests>();
  {
    const auto lock = lock_if_polled();
    starting_requests_ = requests.get();
    dispatch(Call(call));
  }
  if (request != nullptr) {
    *request = requests.release();
  } else {
    wait_for(*requests);
  }
}

template <class Blocking, class Nonblocking, class... Arguments>
void MpiModel::collective(const char* name, Blocking blocking, Nonblocking nonblocking,
                          Arguments... arguments) {
  check(is_polled_ ? nonblocking(arguments..., comm_, starting_requests_->add_collective())
                   : blocking(arguments..., comm_),
        name);
}

void MpiModel::transfer(const Call& call, Tag tag) {
  if (is_polled_) return starting_requests_->start_transfer(call, tag, comm_);
  Requests requests;
  requests.start_transfer(call, tag, comm_);
  wait_for(requests);
}

void MpiModel::compute_layouts(const Call& call) {
  const auto fill = [&](Layout& layout, auto count_for) {
    layout.counts.resize(size_);
    layout.offsets.resize(size_);
    for (int rank = 0, offset = 0; rank < size_; offset += layout.counts[rank++]) {
      layout.counts[rank] = static_cast<int>((call.*count_for)(rank));
      layout.offsets[rank] = offset;
    }
  };
  fill(in_, &Call::input_count);
  fill(out_, &Call::output_count);
}

const void* MpiModel::input_or_in_place(const Call& call) const {
  return lies_in(call.input(), call.output()) ? MPI_IN_PLACE : call.input().data();
}

void* MpiModel::output_or_in_place(const Call& call) const {
  return lies_in(call.output(), call.input()) ? MPI_IN_PLACE : call.output().data();
}

void MpiModel::barrier(const Call& /*call*/) {
  collective("MPI_Barrier", MPI_Barrier, MPI_Ibarrier);
}

// MPI wants MPI_IN_PLACE on all ranks or on none, while cohort lets each rank choose. So the input
// is always copied to the output first.
void MpiModel::all_reduce(const Call& call) {
  copy(call.input(), call.output().data());
  const auto [type, op] = arithmetic_for(call.input().type(), call.op());
  collective("MPI_Allreduce", MPI_Allreduce, MPI_Iallreduce, MPI_IN_PLACE, call.output().data(),
             block_of(call), type, op);
}

// The input for a reduction of which this rank is the root. MPICH 4.0 crashes if a root other than
// rank 0 reduces in place, so in that case this returns a copy in `scratch_`.
ConstBuffer MpiModel::unaliased_root_input(ConstBuffer in, const void* out) {
  if (has_open_mpi_abi || rank_ == 0 || in.data() != out || in.device().kind != Device::Kind::cpu)
    return in;
  const auto* bytes = static_cast<const std::byte*>(in.data());
  scratch_.assign(bytes, bytes + in.size_bytes());
  return {scratch_.data(), in.count(), in.type()};
}

void MpiModel::reduce_to(ConstBuffer in, void* out, Op op, int root) {
  const Arithmetic arithmetic = arithmetic_for(in.type(), op);
  const bool is_root = rank_ == root;
  collective("MPI_Reduce", MPI_Reduce, MPI_Ireduce,
             is_root && in.data() == out ? MPI_IN_PLACE : in.data(), is_root ? out : nullptr,
             count_of(in), arithmetic.type, arithmetic.op, root);
}

void MpiModel::reduce(const Call& call) {
  void* out = call.output().data();
  reduce_to(rank_ == call.root() ? unaliased_root_input(call.input(), out) : call.input(), out,
            call.op(), call.root());
}

// MPI's in-place form would overwrite the other ranks' blocks of the input. So a small block that
// is in place arrives in scratch memory. Large blocks, and those in GPU memory, are reduced to
// their ranks with one MPI_Reduce for each chunk.
void MpiModel::reduce_scatter(const Call& call) {
  compute_layouts(call);
  const ConstBuffer in = call.input();
  const Buffer out = call.output();
  const std::size_t chunk = chunk_bytes / size_of(in.type());
  if (call.block_count() <= chunk && in.device().kind == Device::Kind::cpu) {
    const bool in_place = lies_in(out, in) || out.count() == 0;
    if (in_place) scratch_.resize(out.size_bytes() + 1);
    const auto [type, op] = arithmetic_for(in.type(), call.op());
    collective("MPI_Reduce_scatter", MPI_Reduce_scatter, MPI_Ireduce_scatter, in.data(),
               in_place ? scratch_.data() : out.data(), in_.counts.data(), type, op);
    if (!in_place || out.count() == 0) return;
    const auto deliver = [this, out] {
      std::memcpy(out.data(), scratch_.data(), out.size_bytes());
    };
    return is_polled_ ? starting_requests_->then(deliver) : deliver();
  }
  const ConstBuffer own =
      unaliased_root_input(in.slice(in_.offsets[rank_], out.count()), out.data());
  for (std::size_t first = 0; first < call.block_count(); first += chunk) {
    for (int root = 0; root < size_; ++root) {
      if (first >= call.input_count(root)) continue;
      const std::size_t count = std::min(chunk, call.input_count(root) - first);
      reduce_to(
          root == rank_ ? own.slice(first, count) : in.slice(in_.offsets[root] + first, count),
          out.slice(root == rank_ ? first : 0, 0).data(), call.op(), root);
    }
  }
}

void MpiModel::broadcast(const Call& call) {
  collective("MPI_Bcast", MPI_Bcast, MPI_Ibcast, call.output().data(), block_of(call), MPI_BYTE,
             call.root());
}

// MPI wants MPI_IN_PLACE on all ranks or on none, while cohort lets each rank choose. So this
// rank's block is always copied into the output first.
void MpiModel::all_gather(const Call& call) {
  compute_layouts(call);
  const ConstBuffer in = call.input();
  void* out = call.output().data();
  copy(in, call.output().slice(out_.offsets[rank_], 0).data());
  if (call.raw().output_counts == nullptr) {
    collective("MPI_Allgather", MPI_Allgather, MPI_Iallgather, MPI_IN_PLACE, 0, MPI_BYTE, out,
               block_of(call), MPI_BYTE);
  } else {
    collective("MPI_Allgatherv", MPI_Allgatherv, MPI_Iallgatherv, MPI_IN_PLACE, 0, MPI_BYTE, out,
               out_.counts.data(), out_.offsets.data(), MPI_BYTE);
  }
}

void MpiModel::gather(const Call& call) {
  collective("MPI_Gather", MPI_Gather, MPI_Igather, input_or_in_place(call), block_of(call),
             MPI_BYTE, call.output().data(), block_of(call), MPI_BYTE, call.root());
}

void MpiModel::gather_v(const Call& call) {
  compute_layouts(call);
  collective("MPI_Gatherv", MPI_Gatherv, MPI_Igatherv, input_or_in_place(call),
             count_of(call.input()), MPI_BYTE, call.output().data(), out_.counts.data(),
             out_.offsets.data(), MPI_BYTE, call.root());
}

void MpiModel::scatter(const Call& call) {
  collective("MPI_Scatter", MPI_Scatter, MPI_Iscatter, call.input().data(), block_of(call),
             MPI_BYTE, output_or_in_place(call), block_of(call), MPI_BYTE, call.root());
}

void MpiModel::scatter_v(const Call& call) {
  compute_layouts(call);
  collective("MPI_Scatterv", MPI_Scatterv, MPI_Iscatterv, call.input().data(), in_.counts.data(),
             in_.offsets.data(), MPI_BYTE, output_or_in_place(call), count_of(call.output()),
             MPI_BYTE, call.root());
}

void MpiModel::all_to_all(const Call& call) {
  collective("MPI_Alltoall", MPI_Alltoall, MPI_Ialltoall, call.input().data(), block_of(call),
             MPI_BYTE, call.output().data(), block_of(call), MPI_BYTE);
}

void MpiModel::all_to_all_v(const Call& call) {
  compute_layouts(call);
  // MPICH refuses two equal pointers as aliased buffers, even if both are null.
  static std::byte nothing{};
  void* out = call.output().count() != 0 ? call.output().data() : &nothing;
  collective("MPI_Alltoallv", MPI_Alltoallv, MPI_Ialltoallv, call.input().data(), in_.counts.data(),
             in_.offsets.data(), MPI_BYTE, out, out_.counts.data(), out_.offsets.data(), MPI_BYTE);
}

}  // namespace cohort::mpi
