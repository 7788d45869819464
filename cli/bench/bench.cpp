#include "bench/bench.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cstdio>
#include <nlohmann/json.hpp>

#include "bench/measure.hpp"
#include "cohort/cohort.hpp"
#include "os/text.hpp"

namespace cohort::cli {
namespace {

using bench::Plan;
using bench::Result;
using Json = nlohmann::ordered_json;

struct BenchRequest {
  std::string backend = "auto";
  std::optional<int> nproc;
  std::string operations = "all";
  std::string min_bytes = "8";
  std::string max_bytes = "64M";
  int factor = 4;
  std::string type = "float32";
  std::string op = "sum";
  int root = 0;
  std::string memory = "host";
  int warmup = 3;
  std::optional<int> iterations;
  bool json = false;
};

template <class Enum>
Enum parse_name(const char* option, const std::string& text, const std::vector<Enum>& choices) {
  std::vector<std::string> names;
  for (const Enum choice : choices) {
    if (name_of(choice) == text) return choice;
    names.emplace_back(name_of(choice));
  }
  throw Error(fmt::format("{} is {}, but must be one of {}", option, detail::quote(text),
                          detail::join(names, ", ")));
}

template <class Enum>
std::vector<Enum> from_to(Enum first, Enum last) {
  std::vector<Enum> values;
  for (auto i = static_cast<int>(first); i <= static_cast<int>(last); ++i) {
    values.push_back(static_cast<Enum>(i));
  }
  return values;
}

std::vector<Operation> parse_operations(const std::string& list) {
  std::vector<Operation> all = from_to(Operation::barrier, Operation::all_to_all_v);
  all.push_back(Operation::send_recv);
  if (list == "all") return all;
  std::vector<Operation> chosen;
  for (const std::string& name : detail::split(list, ',')) {
    chosen.push_back(parse_name("--operations", name, all));
  }
  if (chosen.empty()) throw Error("--operations names no operation");
  return chosen;
}

std::size_t parse_size(const char* option, const std::string& text) {
  static const std::map<std::string_view, unsigned> shifts{
      {"", 0}, {"b", 0}, {"k", 10}, {"kib", 10}, {"m", 20}, {"mib", 20}, {"g", 30}, {"gib", 30}};
  constexpr std::size_t limit = std::size_t{64} << 30U;
  std::size_t number = 0;
  const char* end = text.data() + text.size();
  const auto unit = shifts.find(
      detail::lowercase(detail::cleaned({std::from_chars(text.data(), end, number).ptr, end})));
  if (unit == shifts.end() || number == 0 || number > limit >> unit->second) {
    throw Error(fmt::format("{} is {}, but must be a size from 1 to 64G, such as 8, 64K or 16M",
                            option, detail::quote(text)));
  }
  return number << unit->second;
}

void require_range(const char* option, int value, int lowest, int highest) {
  detail::parse_bounded(option, std::to_string(value), lowest, highest);
}

bench::Memory parse_memory(const std::string& text) {
  if (text == "host") return bench::Memory::host;
  if (text == "allocate") return bench::Memory::allocate;
  if (text == "device") return bench::Memory::device;
  throw Error(
      fmt::format("--memory is {}, but must be host, allocate or device", detail::quote(text)));
}

std::vector<Plan> make_plans(const BenchRequest& request) {
  Plan plan{.type = parse_name("--type", request.type, from_to(DataType::int8, DataType::float64)),
            .op = parse_name("--op", request.op, from_to(Op::sum, Op::bit_xor)),
            .root = request.root,
            .memory = parse_memory(request.memory),
            .warmup = request.warmup,
            .iterations = request.iterations};
  if (is_floating(plan.type) && plan.op >= Op::bit_and) {
    throw Error(fmt::format("--op {} needs an integer --type", request.op));
  }
  require_range("--factor", request.factor, 2, 1 << 20);
  require_range("--warmup", request.warmup, 0, 10'000'000);
  require_range("--iterations", request.iterations.value_or(1), 1, 10'000'000);
  const std::size_t smallest = parse_size("--min-bytes", request.min_bytes);
  const std::size_t largest = parse_size("--max-bytes", request.max_bytes);
  if (smallest > largest) throw Error("--min-bytes is above --max-bytes");
  if (largest < size_of(plan.type)) throw Error("--max-bytes is below the size of one element");

  std::vector<std::size_t> sizes;
  for (std::size_t bytes = smallest; bytes < largest; bytes *= request.factor)
    sizes.push_back(bytes);
  sizes.push_back(largest);
  std::vector<Plan> plans;
  for (const Operation operation : parse_operations(request.operations)) {
    plan.operation = operation;
    for (const std::size_t bytes :
         operation == Operation::barrier ? std::vector<std::size_t>{0} : sizes) {
      plan.bytes = bytes;
      plans.push_back(plan);
    }
  }
  return plans;
}

std::string_view op_name(const Plan& plan) {
  return bench::is_reduction(plan.operation) ? name_of(plan.op) : "none";
}

int root_of(const Plan& plan) { return bench::has_root(plan.operation) ? plan.root : -1; }

void print_heading(Operation operation) {
  constexpr auto columns =
      "#{:>11} {:>11} {:>8} {:>7} {:>4} {:>10} {:>7} {:>7} {:>6} {:>10} {:>10} {:>10}\n";
  fmt::print("#\n# {} ({})\n", name_of(operation), name_of(world().support(operation)));
  fmt::print(columns, "size", "count", "type", "redop", "root", "time", "algbw", "busbw", "#wrong",
             "p50", "p90", "p99");
  fmt::print(columns, "(B)", "(elements)", "", "", "", "(us)", "(GB/s)", "(GB/s)", "", "(us)",
             "(us)", "(us)");
}

void print_row(const Plan& plan, const Result& result) {
  fmt::print(
      "{:>12} {:>11} {:>8} {:>7} {:>4} {:>10.2f} {:>7.2f} {:>7.2f} {:>6} {:>10.2f} {:>10.2f} "
      "{:>10.2f}\n",
      result.bytes, result.count, name_of(plan.type), op_name(plan), root_of(plan), result.mean,
      result.algorithm_bandwidth, result.bus_bandwidth, result.wrong, result.p50, result.p90,
      result.p99);
  std::fflush(stdout);
}

Json to_json(const Plan& plan, const Result& result) {
  return {{"operation", name_of(plan.operation)},
          {"bytes", result.bytes},
          {"count", result.count},
          {"type", name_of(plan.type)},
          {"op", op_name(plan)},
          {"root", root_of(plan)},
          {"iterations", result.iterations},
          {"time_us", result.mean},
          {"min_us", result.min},
          {"p50_us", result.p50},
          {"p90_us", result.p90},
          {"p99_us", result.p99},
          {"algbw_gb_s", result.algorithm_bandwidth},
          {"busbw_gb_s", result.bus_bandwidth},
          {"wrong", result.wrong}};
}

// Returns the number of wrong elements.
std::uint64_t run_plans(const BenchRequest& request, const std::vector<Plan>& plans) {
  const Communicator comm = world();
  require_range("--root", request.root, 0, comm.get_world_size() - 1);
  const bool prints_table = comm.is_main_process() && !request.json;
  if (prints_table) {
    fmt::print("# cohort {}: backend {}, ranks {}, nodes {}, {} memory\n", version(),
               comm.backend(), comm.get_world_size(), comm.get_nnodes(), request.memory);
  }
  Json results = Json::array();
  std::uint64_t wrong = 0;
  std::optional<Operation> current;
  for (const Plan& plan : plans) {
    if (std::exchange(current, plan.operation) != plan.operation && prints_table) {
      print_heading(plan.operation);
    }
    if (comm.support(plan.operation) == Support::unsupported) continue;
    const std::optional<Result> result = bench::measure(comm, plan);
    if (!result) continue;
    wrong += result->wrong;
    results.push_back(to_json(plan, *result));
    if (prints_table) print_row(plan, *result);
  }
  if (prints_table) fmt::print("#\n# wrong elements: {}\n", wrong);
  if (comm.is_main_process() && request.json) {
    const Json report{{"version", version()},           {"backend", comm.backend()},
                      {"ranks", comm.get_world_size()}, {"nodes", comm.get_nnodes()},
                      {"memory", request.memory},       {"results", results}};
    fmt::print("{}\n", report.dump(2, ' ', false, Json::error_handler_t::replace));
  }
  std::fflush(stdout);
  return wrong;
}

int run_bench(const BenchRequest& request) {
  const std::vector<Plan> plans = make_plans(request);
  const auto run = [&](int /*local_rank*/) { return run_plans(request, plans); };
  return spawn(request.backend, run, {.nproc_per_node = request.nproc}).front() == 0 ? 0 : 1;
}

}  // namespace

Command bench_command() {
  auto request = std::make_shared<BenchRequest>();
  return {
      "bench",
      "Time operations over a range of sizes",
      {{"backend", &request->backend, "A backend's name, or the path of a plugin (default: auto)"},
       {"-n,-np,--nproc-per-node", &request->nproc,
        "Spawn so many ranks, instead of joining the launcher's job"},
       {"--operations", &request->operations, "Such as all_reduce,broadcast (default: all)"},
       {"-b,--min-bytes", &request->min_bytes, "The first size (default: 8)"},
       {"-e,--max-bytes", &request->max_bytes, "The last size (default: 64M)"},
       {"-f,--factor", &request->factor, "From one size to the next (default: 4)"},
       {"--type", &request->type, "The element type (default: float32)"},
       {"--op", &request->op, "The reductions' operator (default: sum)"},
       {"--root", &request->root, "The root, where there is one (default: 0)"},
       {"--memory", &request->memory, "host, allocate or device (default: host)"},
       {"--warmup", &request->warmup, "Untimed calls for each size (default: 3)"},
       {"--iterations", &request->iterations,
        "Timed calls for each size (default: about 0.1 s of them)"},
       {"--json", &request->json, "Print JSON instead of tables"}},
      [request] { return run_bench(*request); }};
}

}  // namespace cohort::cli
