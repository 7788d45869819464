// network_rank CONTENDER SOCKET
//
// One rank of cohort or of plain MPI, which makes the calls that slow_link.py asks for over a Unix
// socket. CONTENDER is a backend of cohort, or `direct-mpi`. jobs.py describes the messages.
#include <mpi.h>
#include <sched.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cohort/cohort.hpp>
#include <numeric>
#include <optional>
#include <sstream>
#include <stdexcept>
#include <vector>

namespace {

using cohort::Buffer;
using cohort::Op;
using cohort::Operation;

// The connection to slow_link.py.
class Referee {
 public:
  explicit Referee(const std::string& path) : fd_(::socket(AF_UNIX, SOCK_SEQPACKET, 0)) {
    sockaddr_un address{};
    address.sun_family = AF_UNIX;
    path.copy(address.sun_path, sizeof address.sun_path - 1);
    if (::connect(fd_, reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0)
      throw std::runtime_error("cannot connect to " + path);
  }
  Referee(const Referee&) = delete;
  Referee& operator=(const Referee&) = delete;
  ~Referee() { ::close(fd_); }

  /// Returns the answer, which is empty once there is nothing more to do.
  std::string say(const std::string& text) {
    if (::send(fd_, text.data(), text.size(), MSG_NOSIGNAL) < 0) return {};
    std::string answer(4096, '\0');
    answer.resize(std::max<ssize_t>(::recv(fd_, answer.data(), answer.size(), 0), 0));
    return answer;
  }

 private:
  int fd_;
};

// One call, as this rank makes it.
struct Task {
  Task(const std::string& message, int own_rank) : rank(own_rank) {
    std::istringstream words(message);
    std::string name;
    std::string op;
    words >> name >> type >> op >> reduction.prescale >> reduction.postscale >> root;
    for (std::size_t count = 0; words >> count;) counts.push_back(count);
    while (name_of(operation) != name)
      operation = static_cast<Operation>(static_cast<int>(operation) + 1);
    reduction.op = op == "avg" ? Op::avg : Op::sum;
    reduces = name.find("reduce") != std::string::npos;
    gathers = name.find("gather") != std::string::npos;
    scatters = name.find("scatter") != std::string::npos;
    transposes = name.starts_with("all_to_all");
    if (transposes) std::ranges::rotate(counts, counts.begin() + rank);
    total = std::reduce(counts.begin(), counts.end());
    has_output = rank == root || !(name == "reduce" || name.starts_with("gather"));
  }

  int rank;
  Operation operation = Operation::barrier;
  std::string type;
  cohort::Reduction reduction;
  int root = 0;
  std::vector<std::size_t> counts;
  std::size_t total = 0;
  bool reduces, gathers, scatters, transposes, has_output;
};

void call_cohort(const Task& task, Buffer in, Buffer out) {
  switch (task.operation) {
    case Operation::all_reduce:
      return cohort::all_reduce(out, task.reduction);
    case Operation::reduce:
      return cohort::reduce(out, task.reduction, task.root);
    case Operation::broadcast:
      return cohort::broadcast(out, task.root);
    case Operation::reduce_scatter:
      return cohort::reduce_scatter(in, out, task.reduction);
    case Operation::reduce_scatter_v:
      return cohort::reduce_scatter_v(in, out, task.counts, task.reduction);
    case Operation::all_gather:
      return cohort::all_gather(in, out);
    case Operation::all_gather_v:
      return cohort::all_gather_v(in, out, task.counts);
    case Operation::gather:
      return cohort::gather(in, out, task.root);
    case Operation::gather_v:
      return cohort::gather_v(in, out, task.counts, task.root);
    case Operation::scatter:
      return cohort::scatter(in, out, task.root);
    case Operation::scatter_v:
      return cohort::scatter_v(in, out, task.counts, task.root);
    case Operation::all_to_all:
      return cohort::all_to_all(in, out);
    default:
      return cohort::all_to_all_v(in, out, task.counts, task.counts);
  }
}

// Takes only sums of float32. An error ends the job, as is MPI's default.
int call_mpi(const Task& task, void* in, void* out) {
  const std::vector<int> sizes(task.counts.begin(), task.counts.end());
  std::vector<int> starts(sizes.size());
  std::exclusive_scan(sizes.begin(), sizes.end(), starts.begin(), 0);
  const int* counts = sizes.data();
  const int* offsets = starts.data();
  const int own = sizes[task.rank];
  const auto total = static_cast<int>(task.total);
  MPI_Datatype type = MPI_FLOAT;
  MPI_Comm world = MPI_COMM_WORLD;
  switch (task.operation) {
    case Operation::all_reduce:
      return MPI_Allreduce(MPI_IN_PLACE, out, total, type, MPI_SUM, world);
    case Operation::reduce:
      return MPI_Reduce(task.has_output ? MPI_IN_PLACE : out, task.has_output ? out : nullptr,
                        total, type, MPI_SUM, task.root, world);
    case Operation::broadcast:
      return MPI_Bcast(out, total, type, task.root, world);
    case Operation::reduce_scatter:
      return MPI_Reduce_scatter_block(in, out, own, type, MPI_SUM, world);
    case Operation::reduce_scatter_v:
      return MPI_Reduce_scatter(in, out, counts, type, MPI_SUM, world);
    case Operation::all_gather:
      return MPI_Allgather(in, own, type, out, own, type, world);
    case Operation::all_gather_v:
      return MPI_Allgatherv(in, own, type, out, counts, offsets, type, world);
    case Operation::gather:
      return MPI_Gather(in, own, type, out, own, type, task.root, world);
    case Operation::gather_v:
      return MPI_Gatherv(in, own, type, out, counts, offsets, type, task.root, world);
    case Operation::scatter:
      return MPI_Scatter(in, own, type, out, own, type, task.root, world);
    case Operation::scatter_v:
      return MPI_Scatterv(in, counts, offsets, type, out, own, type, task.root, world);
    case Operation::all_to_all:
      return MPI_Alltoall(in, own, type, out, own, type, world);
    default:
      return MPI_Alltoallv(in, counts, offsets, type, out, counts, offsets, type, world);
  }
}

// Rank r has contributed r + 1 to every element.
template <class T>
bool is_right(const Task& task, std::span<const T> out) {
  const auto all_are = [](std::span<const T> part, double expected) {
    return std::ranges::all_of(part, [&](T x) { return static_cast<float>(x) == expected; });
  };
  const auto ranks = static_cast<double>(task.counts.size());
  if (task.reduces) {
    const auto [op, prescale, postscale] = task.reduction;
    return all_are(out, prescale * postscale * (op == Op::avg ? 1 : ranks) * (ranks + 1) / 2);
  }
  if (!task.gathers && !task.transposes) return all_are(out, task.root + 1);
  int source = 0;
  for (const std::size_t count : task.counts) {
    if (!all_are(out.first(count), ++source)) return false;
    out = out.subspan(count);
  }
  return true;
}

std::string now() {
  return std::to_string(std::chrono::steady_clock::now().time_since_epoch().count());
}

// Returns the answer to its last message.
template <class T>
std::string perform(const Task& task, bool on_mpi, Referee& referee) {
  static std::vector<T> in;
  static std::vector<T> out;
  const bool in_place = !task.gathers && !task.scatters && !task.transposes;
  const T own(static_cast<float>(task.rank + 1));
  in.assign(in_place ? 0 : task.gathers ? task.counts[task.rank] : task.total, own);
  out.assign(task.scatters ? task.counts[task.rank] : task.total, in_place ? own : T(0.0F));
  const std::string order = referee.say("ready");
  if (order.empty()) return {};
  const int calls = std::stoi(order);

  const std::string start = now();
  for (int call = 0; call < calls; ++call) {
    if (call != 0 && in_place && task.reduces) std::ranges::fill(out, own);
    if (on_mpi) {
      call_mpi(task, in.data(), out.data());
    } else {
      call_cohort(task, in, out);
    }
  }
  if (referee.say(start + ' ' + now()).empty()) return {};
  return referee.say(!task.has_output || is_right<T>(task, out) ? "right" : "wrong");
}

void serve(const std::string& socket, int rank, bool on_mpi) {
  Referee referee(socket);
  for (std::string message = referee.say("started"); !message.empty();) {
    const Task task(message, rank);
    const auto typed = task.type == "float16"    ? perform<cohort::float16>
                       : task.type == "bfloat16" ? perform<cohort::bfloat16>
                                                 : perform<float>;
    message = typed(task, on_mpi, referee);
  }
}

// MPI polls, so two of its ranks on one CPU would hold each other up. mpirun cannot prevent that,
// since it takes the nodes for separate machines.
void take_own_cpu(int rank, int ranks) {
  cpu_set_t cpus;
  if (::sched_getaffinity(0, sizeof cpus, &cpus) != 0 || CPU_COUNT(&cpus) < ranks) return;
  for (int cpu = 0, index = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &cpus) && index++ != rank) CPU_CLR(cpu, &cpus);
  }
  ::sched_setaffinity(0, sizeof cpus, &cpus);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  const std::string contender = argv[1];
  if (contender != "direct-mpi") {
    const cohort::Parallel parallel(contender);
    serve(argv[2], cohort::get_rank(), false);
    return 0;
  }
  MPI_Init(nullptr, nullptr);
  int rank = 0;
  int ranks = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  take_own_cpu(rank, ranks);
  serve(argv[2], rank, true);
  return MPI_Finalize();
}
