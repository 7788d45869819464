#include "plugin/instance.hpp"

#include <fmt/format.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "cohort/codec.hpp"
#include "cohort/detail/thread_flags.hpp"
#include "cohort/dist_model.hpp"
#include "control/store_client.hpp"
#include "kernels/kernels.hpp"
#include "os/alarm.hpp"
#include "os/forced_exit.hpp"
#include "os/system.hpp"
#include "os/text.hpp"
#include "os/threads.hpp"

namespace cohort::detail {

constinit cohort_call blank_call = [] {
  cohort_call call{};
  call.size = sizeof call;
  call.destination = call.source = -1;
  return call;
}();

BackendInstance::BackendInstance(const PluginServices& services, Backend backend, Topology topology,
                                 const BackendInstance* parent, std::vector<int> parent_ranks)
    : Transport(std::move(topology)),
      services_(services),
      backend_(std::move(backend)),
      parent_ranks_(std::move(parent_ranks)) {
  describe_ranks_to_plugin();
  offer_services();
  if (parent != nullptr) {
    plugin_host_.parent = parent->handle_;
    plugin_host_.parent_ranks = parent_ranks_.data();
    funnel_ = parent->funnel_;
  }
  // A backend may need a socket for each peer, and a second one while it connects.
  reserve_descriptors(2 * topology_.size());
  cohort_text error{};
  const BackendThreads new_threads_are_the_backends;
  if (backend_.table.create(&plugin_host_, &handle_, &error) != COHORT_PLUGIN_OK) {
    throw BackendFailure(
        fmt::format("the backend {} cannot start: {}", quote(backend_.name), error.text));
  }
  plugin_host_.parent = nullptr;
}

BackendInstance::~BackendInstance() {
  abort_on_failure_ = nullptr;
  cohort_text error{};
  if (needs_finalize_ && !failure().is_set() &&
      backend_.table.finalize(handle_, &error) != COHORT_PLUGIN_OK) {
    const int rank = services_.placement.rank;
    failure().note_closing_error(fmt::format("the backend {} did not finalize on rank {}: {}",
                                             quote(backend_.name), rank, error.text),
                                 rank);
  }
  std::optional<Alarm> alarm;
  try {
    if (is_stream_ordered_)
      alarm.emplace(services_.settings.abort_timeout, [this] { give_up_on_abort(); });
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): there is no thread to be had.
  }
  backend_.table.destroy(handle_);
}

void BackendInstance::give_up_on_abort() const {
  const std::string stuck = fmt::format(
      "the backend {} has not stopped on rank {} after {} (abort_timeout), so this process is "
      "ended",
      quote(backend_.name), services_.placement.rank,
      name_duration(services_.settings.abort_timeout));
  const std::string cause = failure().is_set() ? failure().get().message + "\n  " + stuck : stuck;
  print_line(cause);
  force_exit(cause);
}

void BackendInstance::describe_ranks_to_plugin() {
  plugin_host_.size = sizeof plugin_host_;
  plugin_host_.rank = topology_.rank;
  plugin_host_.world_size = topology_.size();
  plugin_host_.local_rank = topology_.local_rank;
  plugin_host_.local_size = topology_.local_size;
  plugin_host_.crowded = services_.placement.is_oversubscribed ? 1 : 0;
  const std::optional<int> chosen = services_.settings.device_of(services_.placement.device_rank);
  plugin_host_.device_rank = chosen.value_or(services_.placement.device_rank);
  plugin_host_.device_is_chosen = chosen ? 1 : 0;
  plugin_host_.nodes = topology_.nodes.data();
  plugin_host_.address = services_.placement.address.c_str();
  plugin_host_.timeout_ns = to_nanoseconds(services_.settings.timeout).count();
}

std::string BackendInstance::store_key(const char* key) const {
  if (failure().is_set()) throw std::runtime_error("the job has failed");
  if (std::strlen(key) > COHORT_STORE_KEY_LIMIT) {
    throw std::length_error(
        fmt::format("a store key may have at most {} bytes", COHORT_STORE_KEY_LIMIT));
  }
  return fmt::format("{}/backend/{}", topology_.id, key);
}

void BackendInstance::offer_services() {
  static constexpr auto self = [](void* context) { return static_cast<BackendInstance*>(context); };
  static constexpr auto store = [](void* context) {
    return StoreClient(self(context)->services_.control);
  };
  plugin_host_.context = this;
  plugin_host_.log = [](void* context, int level, const char* message) {
    self(context)->services_.settings.log.write(level,
                                                self(context)->backend_.name + ": " + message);
  };
  plugin_host_.setting = [](void* context, const char* name) {
    const auto& values = self(context)->services_.backend_settings;
    const auto found = values.find(name);
    return found != values.end() ? found->second.c_str() : nullptr;
  };
  plugin_host_.check_job = [](void* context, cohort_text* error) -> int {
    if (!self(context)->failure().is_set()) return COHORT_PLUGIN_OK;
    copy_text("the job has failed", *error);
    return COHORT_PLUGIN_FAILED;
  };
  plugin_host_.store_set = [](void* context, const char* key, const void* value, std::size_t size,
                              cohort_text* error) {
    return guarded(error, [&] {
      if (size > COHORT_STORE_VALUE_LIMIT) {
        throw std::length_error(fmt::format("a store value may have at most {} bytes, not {}",
                                            COHORT_STORE_VALUE_LIMIT, size));
      }
      const auto* bytes = static_cast<const char*>(value);
      store(context).set(self(context)->store_key(key), {bytes, bytes + size});
    });
  };
  plugin_host_.store_get = [](void* context, const char* key, void* value, std::size_t capacity,
                              std::size_t* size, cohort_text* error) {
    return guarded(error, [&] {
      const std::string found = store(context).get(self(context)->store_key(key));
      *size = found.size();
      found.copy(static_cast<char*>(value), capacity);
    });
  };
  plugin_host_.store_delete = [](void* context, const char* key, cohort_text* error) {
    return guarded(error, [&] { store(context).erase(self(context)->store_key(key)); });
  };
  plugin_host_.reduce = [](void* const* outputs, std::size_t output_count,
                           const void* const* inputs, std::size_t input_count, std::uint64_t count,
                           int type, int op) {
    kernels().reduce({outputs, output_count}, {inputs, input_count}, count,
                     static_cast<DataType>(type), static_cast<Op>(op));
  };
}

void BackendInstance::replace_topology(Topology topology) {
  topology_ = std::move(topology);
  describe_ranks_to_plugin();
}

void BackendInstance::require_same_ranks() const {
  const int rank = reported_rank();
  const int size = reported_size();
  const int local_rank = backend_.table.get_local_rank(handle_);
  // A backend that has its own world also has its own idea of a node.
  const bool local_rank_fits =
      backend_.has(COHORT_OWN_WORLD)
          ? local_rank >= 0 && local_rank < size
          : local_rank == topology_.local_rank || local_rank == services_.placement.local_rank;
  if (rank == topology_.rank && size == topology_.size() && local_rank_fits) return;
  throw BackendFailure(fmt::format(
      "the backend {} takes this process for rank {} of {} (local rank {}), but it is rank {} of "
      "{} (local rank {})",
      quote(backend_.name), rank, size, local_rank, topology_.rank, topology_.size(),
      topology_.local_rank));
}

void BackendInstance::agree_on_capabilities() {
  require_same_ranks();
  if (backend_.table.abort != nullptr)
    abort_on_failure_ = failure().on_failure([this] { backend_.table.abort(handle_); });

  Capabilities own = Capabilities::mandatory();
  if (backend_.table.capabilities != nullptr) backend_.table.capabilities(handle_, &own);
  own.normalise(services_.settings.force_fallbacks);
  is_stream_ordered_ = own.has(COHORT_STREAM_ORDERED);
  own.flags &= ~(Capabilities::batches | Capabilities::polled_transfers);
  if (!is_stream_ordered_ && !services_.settings.force_fallbacks &&
      backend_.table.advance_transfer != nullptr && backend_.table.await_transfers != nullptr) {
    own.flags |= Capabilities::polled_transfers;
  }
  if (is_stream_ordered_ && backend_.table.submit_batch != nullptr)
    own.flags |= Capabilities::batches;
  // On CUDA, release 1.0 took a call without a request for one that had ended.
  if (is_stream_ordered_ && backend_.facts.accelerator != nullptr &&
      (backend_.table.request_test == nullptr || backend_.table.request_order == nullptr ||
       backend_.table.request_free == nullptr)) {
    throw BackendFailure(fmt::format(
        "the backend {} is stream-ordered, but gives no requests; it needs request_test, "
        "request_order and request_free, and in C++ a public request_for",
        quote(backend_.name)));
  }
  if (is_stream_ordered_ && plugin_host_.device_is_chosen != 0 &&
      own.device != plugin_host_.device_rank) {
    throw BackendFailure(fmt::format(
        "the setting device_ids asks for device {}, but the backend {} has taken device {}",
        plugin_host_.device_rank, quote(backend_.name), own.device));
  }
  if (own.max_bytes < sizeof(cohort_signature) * std::max(topology_.size(), 8)) {
    throw BackendFailure(
        fmt::format("the backend {} takes only {} bytes in a call, which is too few for {} ranks",
                    quote(backend_.name), own.max_bytes, topology_.size()));
  }
  if (funnel_ == nullptr && (own.flags & needs_application_thread) != 0) {
    funnel_ = std::make_shared<Funnel>(services_.control, services_.placement.is_oversubscribed,
                                       (own.flags & needs_creating_thread) != 0);
  }

  // This goes through the store, since nothing is known yet about what the backend's calls accept.
  const auto intersect = [](std::string& ours, const std::string& theirs) {
    auto common = decode<Capabilities>(ours);
    common.intersect(decode<Capabilities>(theirs));
    ours = encode(common);
  };
  const std::string common = StoreClient(services_.control)
                                 .fold(topology_.id + "/capabilities", topology_.rank,
                                       topology_.size(), encode(own), intersect);
  own.intersect(decode<Capabilities>(common));  // The device stays this rank's.
  if (is_stream_ordered_ && !own.has(COHORT_STREAM_ORDERED)) {
    throw BackendFailure(
        fmt::format("the backend {} is stream-ordered on rank {}, but not on all ranks",
                    quote(backend_.name), services_.placement.rank));
  }
  capabilities_ = own;
  needs_finalize_ = true;
}

void BackendInstance::submit_through_funnel(const cohort_call& call) const {
  void* request = nullptr;
  const auto poll = [&] {
    if (request == nullptr) request = enqueue(call);
    if (request == nullptr) return true;
    try {
      if (!has_finished(request)) return false;
    } catch (...) {
      free_request(request);
      throw;
    }
    free_request(request);
    return true;
  };
  funnel_->run(std::ref(poll),
               std::max(call.input.count, call.output.count) <= Funnel::small_bytes);
}

void* BackendInstance::enqueue(const cohort_call& call) const {
  void* request = nullptr;
  invoke(backend_.table.submit, &call, &request);
  return request;
}

bool BackendInstance::has_finished(void* request) const {
  cohort_text error;
  error.text[0] = '\0';
  const int status = backend_.table.request_test(handle_, request, &error);
  if (status != COHORT_PLUGIN_OK && status != COHORT_PLUGIN_PENDING) raise(status, error);
  return status == COHORT_PLUGIN_OK;
}

void BackendInstance::order_stream(void* request, void* stream) const {
  cohort_text error{};
  if (backend_.table.request_order(handle_, request, stream, &error) != COHORT_PLUGIN_OK) {
    throw Error(error.text);
  }
}

void BackendInstance::check_background_errors() const {
  if (backend_.table.poll != nullptr) invoke(backend_.table.poll);
}

std::shared_ptr<void> BackendInstance::allocate(std::size_t bytes) const {
  if (backend_.table.allocate == nullptr || services_.settings.force_fallbacks) {
    if (bytes == 0) return nullptr;
    void* data = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) throw_errno(fmt::format("cannot allocate {} bytes", bytes));
    return {data, [bytes](void* mapping) { ::munmap(mapping, bytes); }};
  }
  return allocate_with(backend_.table.allocate, bytes);
}

std::optional<std::shared_ptr<void>> BackendInstance::allocate_device(std::size_t bytes) const {
  if (backend_.table.allocate_device == nullptr || services_.settings.force_fallbacks)
    return std::nullopt;
  return allocate_with(backend_.table.allocate_device, bytes);
}

template <class Entry>
std::shared_ptr<void> BackendInstance::allocate_with(Entry entry, std::size_t bytes) const {
  void* data = nullptr;
  void* allocation = nullptr;
  invoke(entry, bytes, &data, &allocation);
  return {data, [release = backend_.table.release, allocation](void* /*data*/) {
            if (release != nullptr) release(allocation);
          }};
}

void BackendInstance::raise(int status, const cohort_text& error) const {
  if (status == COHORT_PLUGIN_MISMATCH) throw SignatureMismatch();
  throw BackendFailure(backend_.name + ": " + error.text);
}

}  // namespace cohort::detail
