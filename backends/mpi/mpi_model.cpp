#include "backends/mpi/mpi_model.hpp"

#include <charconv>
#include <cstring>
#include <thread>
#include <utility>

namespace cohort::mpi {
namespace {

using namespace std::chrono_literals;

constexpr const char* communicator_setting = "mpi_communicator";

// Counts are ints.
constexpr std::size_t call_limit = 1 << 30;
// One large MPI_Allreduce takes three times as long as the same in pieces that fit the cache.
constexpr std::size_t piece_bytes = 1 << 20;
// With core's header, it stays within what the shared-memory transports send without a handshake.
constexpr std::size_t eager_bytes = 3 << 10;
constexpr std::size_t small_message = 4 << 10;

int count_of(ConstBuffer buffer) { return static_cast<int>(buffer.count()); }
int block_of(const Call& call) { return static_cast<int>(call.block_count()); }

bool lies_in(ConstBuffer part, ConstBuffer whole) {
  const auto offset = reinterpret_cast<std::uintptr_t>(part.data()) -
                      reinterpret_cast<std::uintptr_t>(whole.data());
  return part.count() != 0 && offset < whole.size_bytes();
}

// Unlike MPI_Testall, MPI_Test looks again after it has made progress, which saves a turn.
bool is_done(MPI_Request& request) {
  int done = 0;
  check(MPI_Test(&request, &done, MPI_STATUS_IGNORE), "MPI_Test");
  return done != 0;
}

MPI_Comm world_for(const Host& host) {
  if (const auto text = host.setting(communicator_setting)) {
    MPI_Fint handle = 0;
    const char* end = text->data() + text->size();
    const bool is_number = std::from_chars(text->data(), end, handle).ptr == end;
    MPI_Comm comm = is_number ? MPI_Comm_f2c(handle) : MPI_COMM_NULL;
    if (comm != MPI_COMM_NULL && comm != MPI_Comm{}) return comm;
    throw std::runtime_error("mpi_communicator is not a communicator that this rank belongs to");
  }
  int size = 0;
  check(MPI_Comm_size(MPI_COMM_WORLD, &size), "MPI_Comm_size");
  if (size >= host.world_size()) return MPI_COMM_WORLD;
  throw std::runtime_error("the launcher started " + std::to_string(host.world_size()) +
                           " ranks, but " + library_version() + " sees " + std::to_string(size) +
                           ": the launcher and the plugin are from mismatched MPI builds. Use that "
                           "library's own mpirun, or rebuild the plugin");
}

}  // namespace

MpiModel::MpiModel(const Host& host) : host_(host) {
  if (const auto* parent = static_cast<const MpiModel*>(host.parent())) {
    const auto turn = take_turn();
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
    start(host);
    const auto turn = take_turn();
    check(MPI_Comm_dup(world_for(host), &comm_), "MPI_Comm_dup");
  }
  const auto turn = take_turn();
  MPI_Comm_set_errhandler(comm_, MPI_ERRORS_RETURN);
  MPI_Comm_rank(comm_, &rank_);
  MPI_Comm_size(comm_, &size_);
}

// After a failure, messages may still be on their way, and must not reach a later communicator that
// reuses this one's number.
MpiModel::~MpiModel() {
  int finalized = 0;
  MPI_Finalized(&finalized);
  const auto turn = take_turn();
  if (!aborted_ && finalized == 0) MPI_Comm_free(&comm_);
}

BackendFacts MpiModel::probe() {
  return {.version = library_version(),
          .flags = COHORT_OWN_WORLD | (has_started() ? unsigned{COHORT_FORK_UNSAFE} : 0U),
          .priority = 5,
          .settings = communicator_setting};
}

void MpiModel::capabilities(cohort_capabilities& capabilities) const {
  if (is_cuda_aware()) capabilities.flags |= COHORT_TAKES_CUDA_MEMORY;
  capabilities.max_bytes = call_limit;
  capabilities.reduce_piece_bytes = piece_bytes;
  capabilities.eager_bytes = eager_bytes;
}

void MpiModel::abort() noexcept {
  aborted_ = true;
  note_failure();
}

void MpiModel::transfer(const Call& call, Tag tag) {
  MPI_Request receiving = MPI_REQUEST_NULL;
  MPI_Request sending = MPI_REQUEST_NULL;
  const ConstBuffer in = call.input();
  const Buffer out = call.output();
  auto turn = take_turn();
  if (call.destination() >= 0) {
    check(MPI_Isend(in.data(), count_of(in), MPI_BYTE, call.destination(), tag, comm_, &sending),
          "MPI_Isend");
  }
  if (call.source() >= 0) {
    check(MPI_Irecv(out.data(), count_of(out), MPI_BYTE, call.source(), tag, comm_, &receiving),
          "MPI_Irecv");
  }
  // A small message needs no help to arrive, so a long wait for one can sleep.
  const bool is_small = in.count() <= small_message && out.count() <= small_message;
  constexpr long polls_before_sleep = 100'000;
  bool cancelled = false;
  for (long polls = 0;; ++polls) {
    if (is_done(receiving) && is_done(sending)) break;
    if (aborted_.load(std::memory_order_relaxed) && !std::exchange(cancelled, true)) {
      if (receiving != MPI_REQUEST_NULL) MPI_Cancel(&receiving);
      // A large send keeps its buffer until it is received, so it has to be waited for.
      if (sending != MPI_REQUEST_NULL && is_small) MPI_Request_free(&sending);
    }
    turn = {};
    if (is_small && polls > polls_before_sleep) {
      std::this_thread::sleep_for(50us);
    } else if (host_.crowded() || polls % 256 == 255) {
      std::this_thread::yield();
    }
    turn = take_turn();
  }
  if (cancelled) throw std::runtime_error("aborted");
}

void MpiModel::lay_out(const Call& call) {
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
  const auto turn = take_turn();
  check(MPI_Barrier(comm_), "MPI_Barrier");
}

// In place on every rank, for the same reason as all_gather.
void MpiModel::all_reduce(const Call& call) {
  copy(call.input(), call.output().data());
  const auto turn = take_turn();
  const auto [type, op] = arithmetic_for(call.input().type(), call.op());
  check(MPI_Allreduce(MPI_IN_PLACE, call.output().data(), block_of(call), type, op, comm_),
        "MPI_Allreduce");
}

void MpiModel::reduce_to(ConstBuffer in, void* out, Op op, int root) {
  const auto turn = take_turn();
  const Arithmetic arithmetic = arithmetic_for(in.type(), op);
  const bool is_root = rank_ == root;
  check(MPI_Reduce(is_root && in.data() == out ? MPI_IN_PLACE : in.data(), is_root ? out : nullptr,
                   count_of(in), arithmetic.type, arithmetic.op, root, comm_),
        "MPI_Reduce");
}

void MpiModel::reduce(const Call& call) {
  reduce_to(call.input(), call.output().data(), call.op(), call.root());
}

// MPI's in-place form would overwrite the other ranks' blocks. So small blocks arrive in scratch
// memory, and large ones and a GPU's are reduced to their ranks piece by piece.
void MpiModel::reduce_scatter(const Call& call) {
  lay_out(call);
  const ConstBuffer in = call.input();
  const Buffer out = call.output();
  const std::size_t piece = piece_bytes / size_of(in.type());
  if (call.block_count() <= piece && in.device().kind == Device::Kind::cpu) {
    const bool in_place = lies_in(out, in) || out.count() == 0;
    if (in_place) block_.resize(out.size_bytes() + 1);
    const auto turn = take_turn();
    const auto [type, op] = arithmetic_for(in.type(), call.op());
    check(MPI_Reduce_scatter(in.data(), in_place ? block_.data() : out.data(), in_.counts.data(),
                             type, op, comm_),
          "MPI_Reduce_scatter");
    if (in_place && out.count() != 0) std::memcpy(out.data(), block_.data(), out.size_bytes());
    return;
  }
  for (std::size_t first = 0; first < call.block_count(); first += piece) {
    for (int root = 0; root < size_; ++root) {
      if (first >= call.input_count(root)) continue;
      const std::size_t count = std::min(piece, call.input_count(root) - first);
      reduce_to(in.slice(in_.offsets[root] + first, count),
                out.slice(root == rank_ ? first : 0, 0).data(), call.op(), root);
    }
  }
}

void MpiModel::broadcast(const Call& call) {
  const auto turn = take_turn();
  check(MPI_Bcast(call.output().data(), block_of(call), MPI_BYTE, call.root(), comm_), "MPI_Bcast");
}

// MPI wants MPI_IN_PLACE on all ranks or on none, so this rank's block always goes into place
// first.
void MpiModel::all_gather(const Call& call) {
  lay_out(call);
  const ConstBuffer in = call.input();
  void* out = call.output().data();
  copy(in, call.output().slice(out_.offsets[rank_], 0).data());
  const auto turn = take_turn();
  if (call.raw().output_counts == nullptr) {
    check(MPI_Allgather(MPI_IN_PLACE, 0, MPI_BYTE, out, block_of(call), MPI_BYTE, comm_),
          "MPI_Allgather");
  } else {
    check(MPI_Allgatherv(MPI_IN_PLACE, 0, MPI_BYTE, out, out_.counts.data(), out_.offsets.data(),
                         MPI_BYTE, comm_),
          "MPI_Allgatherv");
  }
}

void MpiModel::gather(const Call& call) {
  const auto turn = take_turn();
  check(MPI_Gather(input_or_in_place(call), block_of(call), MPI_BYTE, call.output().data(),
                   block_of(call), MPI_BYTE, call.root(), comm_),
        "MPI_Gather");
}

void MpiModel::gather_v(const Call& call) {
  lay_out(call);
  const auto turn = take_turn();
  check(MPI_Gatherv(input_or_in_place(call), count_of(call.input()), MPI_BYTE, call.output().data(),
                    out_.counts.data(), out_.offsets.data(), MPI_BYTE, call.root(), comm_),
        "MPI_Gatherv");
}

void MpiModel::scatter(const Call& call) {
  const auto turn = take_turn();
  check(MPI_Scatter(call.input().data(), block_of(call), MPI_BYTE, output_or_in_place(call),
                    block_of(call), MPI_BYTE, call.root(), comm_),
        "MPI_Scatter");
}

void MpiModel::scatter_v(const Call& call) {
  lay_out(call);
  const auto turn = take_turn();
  check(
      MPI_Scatterv(call.input().data(), in_.counts.data(), in_.offsets.data(), MPI_BYTE,
                   output_or_in_place(call), count_of(call.output()), MPI_BYTE, call.root(), comm_),
      "MPI_Scatterv");
}

void MpiModel::all_to_all(const Call& call) {
  const auto turn = take_turn();
  check(MPI_Alltoall(call.input().data(), block_of(call), MPI_BYTE, call.output().data(),
                     block_of(call), MPI_BYTE, comm_),
        "MPI_Alltoall");
}

void MpiModel::all_to_all_v(const Call& call) {
  lay_out(call);
  // MPICH takes two equal pointers for aliasing, even if they are null.
  std::byte nothing{};
  void* out = call.output().count() != 0 ? call.output().data() : &nothing;
  const auto turn = take_turn();
  check(MPI_Alltoallv(call.input().data(), in_.counts.data(), in_.offsets.data(), MPI_BYTE, out,
                      out_.counts.data(), out_.offsets.data(), MPI_BYTE, comm_),
        "MPI_Alltoallv");
}

}  // namespace cohort::mpi
