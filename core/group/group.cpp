#include "group/group.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <numeric>

#include "group/budget.hpp"
#include "os/text.hpp"
#include "tracing/session.hpp"
#include "tracing/tracer.hpp"

namespace cohort::detail {
namespace {

Wait identity_of(const Topology& topology, Wait::Kind kind, int peer) {
  return {kind, topology.id, topology.is_world() ? std::vector<int>() : topology.members,
          peer < 0 ? -1 : topology.members[peer]};
}

}  // namespace

Group::Channel::Channel(Group& group, Wait::Kind kind, int peer)
    : recorder(identity_of(group.topology_, kind, peer), group.name_),
      ticket(group.job_->watch(recorder)),
      lane(*group.job_, group.funnel(), [this, &group](Request& request) {
        if (group.job_->tracer != nullptr) [[unlikely]]
          return group.perform_traced(*this, request);
        group.perform(*this, request);
      }) {}

Group::Group(std::shared_ptr<Job> job, std::unique_ptr<Transport> transport,
             std::shared_ptr<Group> world)
    : job_(std::move(job)),
      world_(std::move(world)),
      topology_(transport->topology()),
      transport_(std::move(transport)),
      funnel_(transport_->funnel()),
      engine_(std::make_unique<Engine>(*transport_)),
      devices_(*transport_, *engine_),
      collectives_(*this, Wait::Kind::collective, -1) {}

Group::~Group() { close(); }

void Group::call(Request&& request) {
  require_thread_that_may_wait(request);
  Lane& lane = prepare(request).lane;
  is_on_device(request) ? devices_.call(lane, request) : lane.run(request);
}

Work Group::call_async(Request&& request) {
  Lane& lane = prepare(request).lane;
  if (is_on_device(request)) return devices_.call_async(lane, request, shared_from_this());
  return lane.enqueue(request, shared_from_this())->handle();
}

Work Group::send_recv_async(Request send, Request recv, bool blocking) {
  if (blocking) require_thread_that_may_wait(send);
  validate(send, topology_.rank, topology_.size());
  validate(recv, topology_.rank, topology_.size());
  validate_pair(send, recv, topology_.rank);
  job_->check();
  if (send.root == topology_.rank) {
    if (is_on_device(send))
      return devices_.send_recv(nullptr, send, nullptr, recv, blocking, shared_from_this());
    copy(send.in, recv.out);
    return {};
  }
  Lane& sending = prepare(send).lane;
  Lane& receiving = prepare(recv).lane;
  if (is_on_device(send))
    return devices_.send_recv(&sending, send, &receiving, recv, blocking, shared_from_this());
  Lane::Task* sent = sending.enqueue(send, shared_from_this());
  Lane::Task* received = receiving.enqueue(recv, shared_from_this());
  received->join_with(sent);
  return received->handle();
}

Group::Channel& Group::prepare(Request& request) {
  validate(request, topology_.rank, topology_.size());
  job_->check();
  if (is_on_device(request)) devices_.admit(request);
  return request.operation < Operation::send ? collectives_ : channel_for(request);
}

void Group::require_thread_that_may_wait(const Request& request) const {
  if (funnel_ == nullptr || !funnel_->refuses_caller()) [[likely]]
    return;
  throw Error(fmt::format("{} at {}: {}", name_of(request.operation),
                          name_place(request.options.file, request.options.line), Funnel::refusal));
}

Group::Channel& Group::channel_for(const Request& request) {
  const auto refuse = [&](const std::string& problem) {
    return Error(fmt::format("{} at {}: {}", name_of(request.operation),
                             name_place(request.options.file, request.options.line), problem));
  };
  if (request.root == topology_.rank) {
    throw refuse(fmt::format("rank {} names itself; only send_recv may do that", request.root));
  }
  const std::lock_guard lock(mutex_);
  if (is_closed()) throw_scope_ended();
  if (engine_->support(request.operation) == Support::unsupported) {
    throw refuse(fmt::format("the backend {} has no send and recv", quote(job_->backend.name)));
  }
  std::unique_ptr<Channel>& channel = peers_[{request.root, request.operation}];
  if (channel == nullptr) {
    const bool sends = request.operation == Operation::send;
    channel =
        std::make_unique<Channel>(*this, sends ? Wait::Kind::send : Wait::Kind::recv, request.root);
  }
  return *channel;
}

// Every call passes through here, on whichever thread runs its lane.
void Group::perform(Channel& channel, Request& request) {
  if (job_->has_failed()) job_->check();
  const Seconds timeout = request.options.timeout.value_or(job_->settings.timeout);
  const std::int64_t timeout_ns = to_nanoseconds(timeout).count();
  channel.recorder.set_caller(request.is_queued ? 0 : this_thread_id());
  channel.recorder.enter(request.signature, request.options, timeout);
  const auto finish = [](Recorder* recorder) { recorder->finish(); };
  const std::unique_ptr<Recorder, decltype(finish)> in_progress(&channel.recorder, finish);
  try {
    if (devices_.is_needed_for(request)) {
      devices_.perform(channel.recorder, request, timeout_ns);
    } else if (&channel == &collectives_) {
      engine_->run(request, job_->settings.checks, timeout_ns);
    } else {
      engine_->transfer(request, job_->settings.checks, timeout_ns);
    }
    if (request.then != nullptr) (*request.then)();
  } catch (const Disagreement&) {
    channel.recorder.annotate(describe_details(request));
    job_->fail(channel.recorder, Inquiry::Reason::mismatch, "");
  } catch (const std::exception&) {
    job_->fail(channel.recorder, Inquiry::Reason::transport, text_of(std::current_exception()));
  }
}

void Group::perform_traced(Channel& channel, Request& request) {
  std::size_t bytes = std::max(request.in.size_bytes(), request.out.size_bytes());
  for (const Buffer& buffer : request.list) bytes += buffer.size_bytes();
  const Tracer::Call call{request.operation,    bytes,
                          topology_.id,         channel.recorder.entered() + 1,
                          request.options.file, request.options.line};
  const auto start = Clock::now();
  // The call on which a job fails is the one most worth seeing.
  const auto record = [&](Tracer* tracer) { tracer->record_call(call, start); };
  const std::unique_ptr<Tracer, decltype(record)> recording(job_->tracer.get(), record);
  perform(channel, request);
}

std::shared_ptr<Group> Group::make_group(Request request,
                                         const std::function<std::vector<int>()>& choose) {
  const std::shared_ptr<Group> world = world_ != nullptr ? world_ : shared_from_this();
  std::shared_ptr<Group> group;
  const std::function<void()> create = [&] {
    std::vector<int> ranks = choose();
    if (std::find(ranks.begin(), ranks.end(), topology_.rank) == ranks.end()) return;
    std::vector<int> members;
    members.reserve(ranks.size());
    for (const int rank : ranks) members.push_back(topology_.members[rank]);
    // The call's number and the first member tell this group from every other one of the parent's.
    std::string id =
        fmt::format("{}.{}-{}", topology_.id, collectives_.recorder.entered(), ranks[0]);
    auto transport = std::make_unique<Transport>(
        *job_, transport_->backend(),
        Topology(std::move(id), std::move(members), job_->rank, job_->nodes), transport_.get(),
        std::move(ranks));
    transport->settle();
    group = std::make_shared<Group>(job_, std::move(transport), world);

    const std::lock_guard lock(world->mutex_);
    std::erase_if(world->groups_, [](const auto& other) { return other.expired(); });
    world->groups_.push_back(group);
  };
  request.then = &create;
  require_thread_that_may_wait(request);
  prepare(request).lane.run(request);
  return group;
}

std::shared_ptr<void> Group::allocate(std::size_t bytes, const CallOptions& options) {
  // The bytes that this process has allocated and not freed. A forked worker starts again from 0,
  // or each would count its parent's.
  static std::atomic<std::uint64_t> held = 0;
  static std::atomic<pid_t> holder = 0;
  const pid_t process = ::getpid();
  if (holder.exchange(process) != process) held = 0;
  const MemoryDemand own{bytes, held};
  std::vector<MemoryDemand> demands(topology_.size());
  std::string shortage;
  std::shared_ptr<void> memory;
  // All ranks decide from the same figures, so a refusal leaves them in step.
  const std::function<void()> obtain = [&] {
    if (needs_bounds(demands)) {
      const auto own_bounds = memory_bounds();
      std::vector<std::array<MemoryBound, 2>> bounds(demands.size());
      Request exchange{.operation = Operation::all_gather,
                       .options = options,
                       .in = {&own_bounds, sizeof own_bounds, DataType::byte},
                       .out = {bounds.data(), bounds.size() * sizeof own_bounds, DataType::byte}};
      run_within_call(exchange);
      shortage = find_shortage(demands, bounds, topology_.nodes, topology_.members);
    }
    if (shortage.empty()) memory = transport_->allocate(bytes);
  };
  call({.operation = Operation::all_gather,
        .options = options,
        .in = {&own, sizeof own, DataType::byte},
        .out = {demands.data(), demands.size() * sizeof own, DataType::byte},
        .purpose = Purpose::allocate,
        .then = &obtain});
  if (!shortage.empty()) {
    throw Error(
        fmt::format("allocate at {}: {}", name_place(options.file, options.line), shortage));
  }
  held += bytes;
  return {memory.get(), [memory, bytes, process](void* /*data*/) {
            if (holder == process) held -= bytes;
          }};
}

std::vector<std::string> Group::all_gather_bytes(const std::string& bytes, std::string_view type,
                                                 Purpose purpose, const CallOptions& options) {
  const std::size_t size = bytes.size();
  std::vector<std::size_t> sizes(topology_.size());
  std::vector<std::string> all;
  // One call as the other ranks see it, so that another thread's cannot come between the two steps.
  const std::function<void()> gather = [&] {
    std::string joined(std::accumulate(sizes.begin(), sizes.end(), std::size_t{0}), '\0');
    Request contents{.operation = Operation::all_gather_v,
                     .options = options,
                     .in = bytes,
                     .out = joined,
                     .out_counts = sizes};
    run_within_call(contents);
    std::size_t first = 0;
    for (const std::size_t count : sizes)
      all.push_back(joined.substr(std::exchange(first, first + count), count));
  };
  call({.operation = Operation::all_gather,
        .options = options,
        .in = {&size, 1},
        .out = sizes,
        .purpose = purpose,
        .value_type = type,
        .then = &gather});
  return all;
}

void Group::broadcast_bytes(std::string& bytes, std::string_view type, int root,
                            const CallOptions& options) {
  std::size_t size = bytes.size();
  const std::function<void()> send = [&] {
    bytes.resize(size);
    Request contents{.operation = Operation::broadcast,
                     .options = options,
                     .in = bytes,
                     .out = bytes,
                     .root = root};
    run_within_call(contents);
  };
  const Buffer count(&size, 1);
  call({.operation = Operation::broadcast,
        .options = options,
        .in = count,
        .out = count,
        .root = root,
        .purpose = Purpose::value,
        .value_type = type,
        .then = &send});
}

void Group::run_within_call(Request& request) {
  validate(request, topology_.rank, topology_.size());
  engine_->run(request, false, to_nanoseconds(collectives_.recorder.timeout()).count());
}

Close Group::finish_calls() noexcept {
  {
    // After this no channel is added.
    const std::lock_guard lock(mutex_);
  }
  const Activity::Waiting waiting(job_->activity);
  collectives_.lane.close();
  std::map<int, Traffic> traffic;
  for (const auto& [key, channel] : peers_) {
    channel->lane.close();
    Traffic& with_peer = traffic[key.first];
    with_peer.peer = topology_.members[key.first];
    (key.second == Operation::send ? with_peer.sent : with_peer.received) =
        channel->recorder.entered();
  }
  devices_.close();
  Close close{0, topology_.id, topology_.size(), collectives_.recorder.entered()};
  for (const auto& [peer, with_peer] : traffic) close.traffic.push_back(with_peer);
  return close;
}

std::vector<std::shared_ptr<Group>> Group::with_its_groups() {
  std::vector<std::shared_ptr<Group>> all{shared_from_this()};
  const std::lock_guard lock(mutex_);
  for (const auto& weak : groups_) {
    if (auto group = weak.lock()) all.push_back(std::move(group));
  }
  return all;
}

void Group::disown() noexcept {
  closed_ = true;
  disowned_ = shared_from_this();
  job_->close_in_child();
  for (const auto& weak : groups_) {
    const std::shared_ptr<Group> group = weak.lock();
    if (group == nullptr) continue;
    group->closed_ = true;
    group->disowned_ = group;
  }
}

void Group::close() noexcept {
  if (before_close_ && !is_closed()) before_close_();
  if (closed_.exchange(true)) return;
  const Job::Unseen unseen;
  Close close = finish_calls();
  const bool together = transport_->has(COHORT_CLOSES_TOGETHER);
  if (world_ != nullptr) {
    engine_.reset();
    return job_->close_group(std::move(close), std::move(transport_), together);
  }
  std::vector<std::weak_ptr<Group>> groups;
  {
    const std::lock_guard lock(mutex_);
    groups.swap(groups_);
  }
  for (const auto& weak : groups) {
    if (const auto group = weak.lock()) group->close();
  }
  finish_tracing(*job_, [&] { job_->leave(std::move(close)); });
  job_->drop_lingering();
  engine_.reset();
  transport_.reset();
  job_->detach();
}

}  // namespace cohort::detail
