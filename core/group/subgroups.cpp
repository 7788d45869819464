// The methods of Group that make a group of some of its ranks.
#include <fmt/format.h>

#include <algorithm>

#include "call/description.hpp"
#include "cohort/codec.hpp"
#include "control/store_client.hpp"
#include "group/group.hpp"
#include "group/recorded_call.hpp"
#include "os/text.hpp"
#include "os/threads.hpp"

namespace cohort::detail {

std::shared_ptr<Group> Group::make_subgroup(const Request& request,
                                            const std::function<std::vector<int>()>& choose) {
  std::shared_ptr<Group> group;
  const FollowUp create = [&] {
    const std::vector<int> ranks = choose();
    if (std::ranges::count(ranks, topology_.rank) == 0) return instance_->skip_group();
    // The call's number and the first member tell this group from the parent's other subgroups.
    std::string id = fmt::format("{}.{}-{}", topology_.id, recorder().entered(), ranks[0]);
    group = create_subgroup(topology_.select(std::move(id), ranks, job_->placement), ranks,
                            instance_.get());
  };
  call(Request(request), &create);
  return group;
}

std::shared_ptr<Group> Group::make_subgroup_among(Request&& request) {
  require_thread_that_may_wait(request);
  admit(request);
  const std::vector<int> ranks(request.ranks.begin(), request.ranks.end());
  if (std::ranges::count(ranks, topology_.rank) == 0) {
    throw refusal(request, fmt::format("only members may call new_group_among, and rank {} is not "
                                       "in the list",
                                       topology_.rank));
  }
  // A backend may use the parent while it creates a group, so no collective may be running there.
  const CallQueue::Turn turn(collectives_);
  job_->failure.check();
  // The members share no count of calls, but each has made as many groups of this list.
  const Topology topology = topology_.select(
      fmt::format("{}.{:016x}-{}", topology_.id, stable_hash(encode(ranks)), ++meetings_[ranks]),
      ranks, job_->placement);

  Recorder meeting({CallKind::meeting, topology.id, topology.members});
  const std::vector<std::size_t> members(topology.members.begin(), topology.members.end());
  meeting.set_labeller([&](std::uint64_t /*call*/) { return name_counts(members); });
  meeting.set_caller(this_thread_id());
  const Registration watched = job_->watchdog.watch(meeting);
  const RecordedCall recorded(request, job_->timeout_of(request), meeting, nullptr);
  try {
    // A backend's start cannot always be aborted, so it begins only once all members have come.
    StoreClient(job_->control)
        .fold(topology.id + "/met", topology.rank, topology.size(), "",
              [](std::string& /*ours*/, const std::string& /*theirs*/) {});
    return create_subgroup(topology, ranks,
                           instance_->lets_members_make_groups() ? instance_.get() : nullptr);
  } catch (const std::exception&) {
    job_->failure.check();
    job_->fail_in_call(request, meeting);
  }
}

std::shared_ptr<Group> Group::create_subgroup(Topology topology, std::vector<int> ranks,
                                              const BackendInstance* parent) {
  auto instance = std::make_unique<BackendInstance>(job_->plugin_services(), instance_->backend(),
                                                    std::move(topology), parent, std::move(ranks));
  instance->agree_on_capabilities();
  auto group = std::make_shared<Group>(job_, std::move(instance), this);
  job_->add_subgroup(group);
  return group;
}

}  // namespace cohort::detail
