// Builds the C table of plugin.h from a DistModel subclass, and keeps exceptions from crossing it.
// This file is part of dist_model.hpp; include that instead.
#pragma once

#include <algorithm>
#include <array>
#include <concepts>
#include <cstddef>
#include <cstring>
#include <exception>
#include <type_traits>

#include "cohort/detail/per_thread.hpp"

namespace cohort {

inline void DistModel::dispatch(const Call& call) {
  using Method = void (DistModel::*)(const Call&);
  // In the order of cohort_operation. COHORT_SEND_RECV never reaches a backend.
  static constexpr std::array methods{&DistModel::barrier,
                                      &DistModel::all_reduce,
                                      &DistModel::all_gather,
                                      &DistModel::broadcast,
                                      &DistModel::reduce,
                                      &DistModel::gather,
                                      &DistModel::scatter,
                                      &DistModel::reduce_scatter,
                                      &DistModel::all_to_all,
                                      &DistModel::all_gather_v,
                                      &DistModel::gather_v,
                                      &DistModel::scatter_v,
                                      &DistModel::reduce_scatter_v,
                                      &DistModel::all_to_all_v,
                                      &DistModel::send,
                                      &DistModel::recv,
                                      Method{},
                                      &DistModel::exchange};
  (this->*methods.at(static_cast<std::size_t>(call.raw().operation)))(call);
}

namespace detail {

inline DistModel& model_of(void* instance) noexcept { return *static_cast<DistModel*>(instance); }

// A pointer to a method that was not overridden still has DistModel as its class.
template <class Signature, class Owner>
std::bool_constant<!std::is_same_v<Owner, DistModel>> is_own(Signature Owner::*);

// Whether `Model` overrides a method of DistModel. It is false if `Model` has only an unrelated
// method of that name, such as a socket's `send`.
#define COHORT_OVERRIDES(method, Signature) \
  requires { requires decltype(detail::is_own<Signature>(&Model::method))::value; }

template <class Model>
constexpr std::uint64_t overridden_operations() noexcept {
  using Run = void(const Call&);
  // In the order of cohort_operation.
  const std::array overridden{true,
                              true,
                              true,
                              COHORT_OVERRIDES(broadcast, Run),
                              COHORT_OVERRIDES(reduce, Run),
                              COHORT_OVERRIDES(gather, Run),
                              COHORT_OVERRIDES(scatter, Run),
                              COHORT_OVERRIDES(reduce_scatter, Run),
                              COHORT_OVERRIDES(all_to_all, Run),
                              COHORT_OVERRIDES(all_gather_v, Run),
                              COHORT_OVERRIDES(gather_v, Run),
                              COHORT_OVERRIDES(scatter_v, Run),
                              COHORT_OVERRIDES(reduce_scatter_v, Run),
                              COHORT_OVERRIDES(all_to_all_v, Run),
                              COHORT_OVERRIDES(send, Run),
                              COHORT_OVERRIDES(recv, Run),
                              false,
                              COHORT_OVERRIDES(exchange, Run)};
  std::uint64_t bits = 0;
  for (std::size_t i = 0; i < overridden.size(); ++i) {
    if (overridden[i]) bits |= std::uint64_t{1} << i;
  }
  return bits;
}

template <class Model>
void fill_capabilities(void* instance, cohort_capabilities* capabilities) noexcept {
  const DistModel& model = model_of(instance);
  capabilities->operations = overridden_operations<Model>();
  for (unsigned type = COHORT_INT8; type <= COHORT_FLOAT64; ++type) {
    unsigned ops = 0;
    for (unsigned op = COHORT_SUM; op <= COHORT_BIT_XOR; ++op) {
      if (model.reduces(static_cast<DataType>(type), static_cast<Op>(op))) ops |= 1U << op;
    }
    capabilities->reductions[type] = static_cast<std::uint16_t>(ops);
  }
  model.capabilities(*capabilities);
}

template <class Model>
void add_static_hooks(cohort_plugin& table) noexcept {
  table.probe = [](cohort_facts* facts, cohort_text* error) {
    return guarded(error, [&] {
      const BackendFacts found = Model::probe();
      facts->flags = found.flags;
      facts->priority = found.priority;
      facts->settings = found.settings;
      facts->local_rank_limit = found.local_rank_limit;
      copy_text(found.version, facts->version);
      if (found.accelerator == nullptr) return;
      if (facts->size <= offsetof(cohort_facts, accelerator)) {
        throw std::runtime_error("it brings its own kind of device, which needs a newer libcohort");
      }
      facts->accelerator = found.accelerator;
    });
  };
  table.launch_command = [](int nproc, cohort_text* command, cohort_text* error) {
    return guarded(error, [&] {
      std::string lines;
      for (const std::string& argument : Model::launch_command(nproc)) lines += argument + '\n';
      if (lines.size() >= sizeof command->text) throw std::length_error("the command is too long");
      copy_text(lines, *command);
    });
  };
  if (&Model::at_exit != &DistModel::at_exit) table.at_exit = [] { Model::at_exit(); };
  if (&Model::missing_at_exit == &DistModel::missing_at_exit) return;
  table.missing_at_exit = [](std::int32_t* ranks, std::size_t capacity) {
    std::size_t count = 0;
    cohort_text ignored;
    guarded(&ignored, [&] {
      for (const int rank : Model::missing_at_exit()) {
        if (count < capacity) ranks[count++] = rank;
      }
    });
    return count;
  };
}

template <std::shared_ptr<void> (DistModel::*method)(std::size_t)>
int allocate_with(void* instance, std::uint64_t bytes, void** data, void** handle,
                  cohort_text* error) noexcept {
  return guarded(error, [&] {
    auto owner = std::make_unique<std::shared_ptr<void>>((model_of(instance).*method)(bytes));
    *data = owner->get();
    *handle = owner.release();
  });
}

inline int submit_batch(void* instance, const cohort_call* const* calls, std::size_t count,
                        void** request, cohort_text* error) noexcept {
  return guarded(error, [&] {
    auto& views = per_thread<std::vector<Call>>();
    views.clear();
    for (const cohort_call* call : std::span(calls, count)) views.emplace_back(*call);
    model_of(instance).submit_batch(views);
    if (request != nullptr) *request = model_of(instance).request_for(views.back());
  });
}

inline void add_requests(cohort_plugin& table) noexcept {
  table.poll = [](void* instance, cohort_text* error) {
    return guarded(error, [&] { model_of(instance).poll(); });
  };
  table.request_test = [](void* instance, void* request, cohort_text* error) -> int {
    bool done = true;
    const int status = guarded(error, [&] { done = model_of(instance).request_test(request); });
    return done ? status : COHORT_PLUGIN_PENDING;
  };
  table.request_order = [](void* instance, void* request, void* stream, cohort_text* error) {
    return guarded(error, [&] { model_of(instance).request_order(request, stream); });
  };
  table.request_free = [](void* instance, void* request) {
    model_of(instance).request_free(request);
  };
}

template <class Model>
void add_polled_transfers(cohort_plugin& table) noexcept {
  static_assert(COHORT_OVERRIDES(await_transfers, void(const std::function<bool()>&) noexcept),
                "a backend with advance_transfer also needs a public await_transfers");
  table.advance_transfer = [](void* instance, const cohort_call* call, std::uint64_t* moved,
                              cohort_text* error) -> int {
    bool has_ended = true;
    const int status = guarded(error, [&] {
      has_ended = static_cast<Model&>(model_of(instance)).advance_transfer(Call(*call), *moved);
    });
    return has_ended ? status : COHORT_PLUGIN_PENDING;
  };
  table.await_transfers = [](void* instance, int (*poll)(void*), void* context) {
    static_cast<Model&>(model_of(instance)).await_transfers([=] { return poll(context) != 0; });
  };
}

}  // namespace detail

/// The C table for a backend class, to export or to pass to `cohort_register_plugin`. The table
/// borrows `name`, which must outlive it.
template <std::derived_from<DistModel> Model>
cohort_plugin make_plugin(const char* name) noexcept {
  static_assert(!std::is_abstract_v<Model>, "a backend must override all seven mandatory methods");
  static_assert(std::is_abstract_v<Model> || std::is_constructible_v<Model, Host>,
                "a backend needs a public constructor that takes const cohort::Host&");
  using detail::guarded;
  using detail::model_of;
  cohort_plugin table{};
  table.size = sizeof table;
  table.abi = COHORT_PLUGIN_ABI;
  table.name = name;
  table.create = [](const cohort_host* host, void** instance, cohort_text* error) {
    return guarded(error, [&] {
      std::unique_ptr<DistModel> model = std::make_unique<Model>(Host(*host));
      *instance = model.release();
    });
  };
  table.get_rank = [](void* instance) { return model_of(instance).get_rank(); };
  table.get_local_rank = [](void* instance) { return model_of(instance).get_local_rank(); };
  table.get_world_size = [](void* instance) { return model_of(instance).get_world_size(); };
  table.submit = [](void* instance, const cohort_call* call, void** request, cohort_text* error) {
    return guarded(error, [&] {
      model_of(instance).dispatch(Call(*call));
      if (request != nullptr) *request = model_of(instance).request_for(Call(*call));
    });
  };
  table.finalize = [](void* instance, cohort_text* error) {
    return guarded(error, [&] { model_of(instance).finalize(); });
  };
  table.destroy = [](void* instance) { delete static_cast<DistModel*>(instance); };
  table.capabilities = detail::fill_capabilities<Model>;
  // A private override counts too, although it cannot be named here.
  if constexpr (!requires {
                  requires std::same_as<decltype(&Model::abort), decltype(&DistModel::abort)>;
                })
    table.abort = [](void* instance) { model_of(instance).abort(); };
  detail::add_static_hooks<Model>(table);
  if constexpr (COHORT_OVERRIDES(allocate, std::shared_ptr<void>(std::size_t)))
    table.allocate = detail::allocate_with<&DistModel::allocate>;
  if constexpr (COHORT_OVERRIDES(allocate_device, std::shared_ptr<void>(std::size_t)))
    table.allocate_device = detail::allocate_with<&DistModel::allocate_device>;
  table.release = [](void* handle) { delete static_cast<std::shared_ptr<void>*>(handle); };
  if constexpr (COHORT_OVERRIDES(submit_batch, void(std::span<const Call>)))
    table.submit_batch = detail::submit_batch;
  if constexpr (COHORT_OVERRIDES(skip_group, void())) {
    table.skip_group = [](void* instance, cohort_text* error) {
      return guarded(error, [&] { model_of(instance).skip_group(); });
    };
  }
  if constexpr (COHORT_OVERRIDES(request_for, void*(const Call&))) detail::add_requests(table);
  if constexpr (COHORT_OVERRIDES(advance_transfer, bool(const Call&, std::uint64_t&)))
    detail::add_polled_transfers<Model>(table);
  return table;
}

}  // namespace cohort

#undef COHORT_OVERRIDES
