#include "check/batches.hpp"

#include <deque>
#include <vector>

#include "check/trial.hpp"
#include "cohort/call_batch.hpp"

namespace cohort::check {
namespace {

enum class Start : std::uint8_t { blocking, async, unbatched };

// Makes the calls as one batch, or else one after another. Unlike other rows, it keeps their roots.
void run_together(Context& context, const std::vector<Case>& calls, Start start) {
  CallBatch batch(context.comm);
  std::deque<Trial> trials;
  for (Case call : calls) {
    call.seed = ++context.seed;
    trials.emplace_back(context.comm, context.memory, call,
                        start == Start::unbatched ? nullptr : &batch);
  }
  const CallOptions options{.stream = context.memory.stream()};
  if (start == Start::blocking) batch.run(options);
  if (start == Start::async) batch.run_async(options).wait();
  for (Trial& trial : trials) {
    if (const std::string wrong = trial.finish(); !wrong.empty()) context.fail(wrong);
  }
}

Case ring(std::size_t count, int distance, DataType type = DataType::float32) {
  return {.operation = Operation::send_recv, .type = type, .count = count, .root = distance};
}

// Every rank sends and receives at once, which can only finish if a batch's calls advance together.
void check_rings(Context& context) {
  const int backwards = context.comm.get_world_size() - 1;
  run_together(context, {ring(3, 1)}, Start::blocking);
  run_together(context, {ring(1'200'001, 1)}, Start::async);
  run_together(context,
               {ring(20001, 1), ring(70001, backwards, DataType::uint8), ring(0, 1), ring(5, 1)},
               Start::blocking);
}

void check_batched_against_plain(Context& context) {
  for (const int parity : {0, 1}) {
    const Start start = context.comm.get_rank() % 2 == parity ? Start::blocking : Start::unbatched;
    run_together(context, {ring(20001, 1)}, start);
    // From rank 0 to rank 1, and back.
    run_together(context,
                 {{.operation = Operation::send, .count = 300001, .root = 0},
                  {.operation = Operation::recv, .count = 7, .root = 1}},
                 start);
  }
}

}  // namespace

void check_batches(Context& context) {
  const int last = context.comm.get_world_size() - 1;
  run_together(context, {}, Start::blocking);
  std::vector<Case> mixed{
      {.count = 20001, .reduction = Op::avg, .form = Form::in_place},
      {.operation = Operation::broadcast, .count = 9, .root = last, .form = Form::in_place},
      {.operation = Operation::all_gather, .type = DataType::int8, .count = 4099},
      {.operation = Operation::reduce_scatter, .count = 2003, .reduction = Op::max}};
  run_together(context, mixed, Start::blocking);

  if (context.comm.support(Operation::send) == Support::unsupported) {
    context.verdict = "passed, without send and recv";
  } else if (last != 0) {
    check_rings(context);
    check_batched_against_plain(context);
    mixed.insert(mixed.begin() + 1, ring(20001, 1));
    run_together(context, mixed, Start::blocking);
  }
  // Few device libraries have this reduction, so core stages it beside the others.
  mixed.push_back(
      {.type = DataType::int16, .count = 33, .reduction = Op::bit_xor, .form = Form::in_place});
  run_together(context, mixed, Start::async);
}

}  // namespace cohort::check
