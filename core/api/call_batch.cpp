#include "cohort/call_batch.hpp"

#include <fmt/format.h>

#include <vector>

#include "cohort/detail/per_thread.hpp"
#include "group/access.hpp"

namespace cohort {

struct CallBatch::State {
  Communicator comm;
  std::vector<detail::Request> requests{};

  void add(const detail::Request& request) {
    if (requests.size() == COHORT_BATCH_LIMIT) {
      throw Error(fmt::format("a batch may have {} calls at most", COHORT_BATCH_LIMIT));
    }
    requests.push_back(request);
  }

  // Running a call changes its request, so `run` gets copies. Their memory is kept for the next.
  template <class Run>
  auto with_members(const CallOptions& options, const Run& run) const {
    using Members = std::vector<detail::Group::BatchMember>;
    const auto clear = [](auto* members) { members->clear(); };
    const std::unique_ptr<Members, decltype(clear)> members(&detail::per_thread<Members>(), clear);
    for (const detail::Request& request : requests) {
      members->push_back({request});
      members->back().request.options = options;
    }
    return run(detail::Access::group(comm), std::span(*members));
  }
};

CallBatch::CallBatch(const Communicator& comm) : state_(std::make_unique<State>(State{comm})) {}
CallBatch::CallBatch(CallBatch&& other) noexcept = default;
CallBatch& CallBatch::operator=(CallBatch&& other) noexcept = default;
CallBatch::~CallBatch() = default;

CallBatch::State& CallBatch::state() const {
  if (!state_) throw Error("this CallBatch was moved from");
  return *state_;
}

CallBatch& CallBatch::send(AsyncInput in, int destination) {
  state().add({Operation::send, {}, in, {}, {}, destination});
  return *this;
}

CallBatch& CallBatch::recv(Buffer out, int source) {
  state().add({Operation::recv, {}, {}, out, {}, source});
  return *this;
}

CallBatch& CallBatch::all_reduce(Buffer data, Reduction op) {
  state().add({Operation::all_reduce, {}, data, data, op});
  return *this;
}

CallBatch& CallBatch::broadcast(Buffer data, int root) {
  state().add({Operation::broadcast, {}, data, data, {}, root});
  return *this;
}

CallBatch& CallBatch::all_gather(AsyncInput in, Buffer out) {
  state().add({Operation::all_gather, {}, in, out});
  return *this;
}

CallBatch& CallBatch::reduce_scatter(AsyncInput in, Buffer out, Reduction op) {
  state().add({Operation::reduce_scatter, {}, in, out, op});
  return *this;
}

void CallBatch::run(const CallOptions& options) {
  state().with_members(options, [](detail::Group& group, auto members) { group.batch(members); });
}

Work CallBatch::run_async(const CallOptions& options) {
  return state().with_members(options, [](detail::Group& group, auto members) {
    return detail::Access::handle(group.batch_async(members));
  });
}

}  // namespace cohort
