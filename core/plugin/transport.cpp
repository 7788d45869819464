#include "plugin/transport.hpp"

#include <fmt/format.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "cohort/codec.hpp"
#include "cohort/detail/thread_flags.hpp"
#include "cohort/dist_model.hpp"
#include "device/staging.hpp"
#include "kernels/kernels.hpp"
#include "os/system.hpp"
#include "os/text.hpp"

namespace cohort::detail {
namespace {

constexpr std::uint64_t bit(unsigned index) { return std::uint64_t{1} << index; }

constexpr std::uint64_t mandatory =
    bit(COHORT_BARRIER) | bit(COHORT_ALL_REDUCE) | bit(COHORT_ALL_GATHER);
constexpr std::uint64_t point_to_point = bit(COHORT_SEND) | bit(COHORT_RECV);
constexpr std::uint64_t eager_limit = 1 << 20;

cohort_capabilities least_capabilities() {
  cohort_capabilities least{};
  least.size = sizeof least;
  least.operations = mandatory;
  least.reductions[COHORT_FLOAT32] = bit(COHORT_SUM);
  return least;
}

void keep_common(cohort_capabilities& ours, const cohort_capabilities& theirs) {
  // That flag is a need, where the others are offers.
  ours.flags = (ours.flags & theirs.flags) | ((ours.flags | theirs.flags) & COHORT_CLOSES_TOGETHER);
  ours.operations &= theirs.operations;
  for (std::size_t type = 0; type < std::size(ours.reductions); ++type) {
    ours.reductions[type] &= theirs.reductions[type];
  }
  ours.max_bytes = std::min(ours.max_bytes, theirs.max_bytes);
  ours.reduce_piece_bytes = std::min(ours.reduce_piece_bytes, theirs.reduce_piece_bytes);
  ours.eager_bytes = std::min(ours.eager_bytes, theirs.eager_bytes);
}

const Transport& transport_of(void* context) { return *static_cast<const Transport*>(context); }

}  // namespace

Transport::Transport(Job& job, Backend backend, Topology topology, const Transport* parent,
                     std::vector<int> parent_ranks)
    : job_(job),
      backend_(std::move(backend)),
      topology_(std::move(topology)),
      parent_ranks_(std::move(parent_ranks)) {
  describe_to_host();
  offer_services();
  if (parent != nullptr) {
    host_.parent = parent->instance_;
    host_.parent_ranks = parent_ranks_.data();
    funnel_ = parent->funnel_;
  }
  // A backend may need a socket for each peer, and a second one while it connects.
  reserve_descriptors(2 * topology_.size());
  cohort_text error{};
  const BackendThreads adopting;
  if (backend_.table.create(&host_, &instance_, &error) != COHORT_PLUGIN_OK) {
    throw BackendFailure(
        fmt::format("the backend {} cannot start: {}", quote(backend_.name), error.text));
  }
  host_.parent = nullptr;
}

Transport::~Transport() {
  abort_ticket_ = nullptr;
  cohort_text error{};
  if (settled_ && !job_.has_failed() &&
      backend_.table.finalize(instance_, &error) != COHORT_PLUGIN_OK) {
    job_.note_unclean_end(fmt::format("the backend {} did not finalize on rank {}: {}",
                                      quote(backend_.name), job_.rank, error.text));
  }
  backend_.table.destroy(instance_);
}

void Transport::describe_to_host() {
  host_.size = sizeof host_;
  host_.rank = topology_.rank;
  host_.world_size = topology_.size();
  host_.local_rank = topology_.local_rank;
  host_.local_size = topology_.local_size;
  host_.crowded = job_.crowded ? 1 : 0;
  host_.device_rank = job_.local_rank;
  host_.nodes = topology_.nodes.data();
  host_.address = job_.address.c_str();
  host_.timeout_ns = to_nanoseconds(job_.settings.timeout).count();
}

std::string Transport::store_key(const char* key) const {
  if (job_.has_failed()) throw std::runtime_error("the job has failed");
  if (std::strlen(key) > COHORT_STORE_KEY_LIMIT) {
    throw std::length_error(
        fmt::format("a store key may have at most {} bytes", COHORT_STORE_KEY_LIMIT));
  }
  return fmt::format("{}/backend/{}", topology_.id, key);
}

void Transport::offer_services() {
  host_.context = this;
  host_.log = [](void* context, int level, const char* message) {
    const Transport& self = transport_of(context);
    self.job_.settings.log.write(level, self.backend_.name + ": " + message);
  };
  host_.setting = [](void* context, const char* name) {
    const auto& values = transport_of(context).job_.backend_settings;
    const auto found = values.find(name);
    return found != values.end() ? found->second.c_str() : nullptr;
  };
  host_.check_job = [](void* context, cohort_text* error) -> int {
    if (!transport_of(context).job_.has_failed()) return COHORT_PLUGIN_OK;
    copy_text("the job has failed", *error);
    return COHORT_PLUGIN_FAILED;
  };
  host_.store_set = [](void* context, const char* key, const void* value, std::size_t size,
                       cohort_text* error) {
    return guarded(error, [&] {
      if (size > COHORT_STORE_VALUE_LIMIT) {
        throw std::length_error(fmt::format("a store value may have at most {} bytes, not {}",
                                            COHORT_STORE_VALUE_LIMIT, size));
      }
      const Transport& self = transport_of(context);
      const auto* bytes = static_cast<const char*>(value);
      self.job_.control().send(Set{self.store_key(key), {bytes, bytes + size}});
    });
  };
  host_.store_get = [](void* context, const char* key, void* value, std::size_t capacity,
                       std::size_t* size, cohort_text* error) {
    return guarded(error, [&] {
      const Transport& self = transport_of(context);
      const std::string found = self.job_.store_get(self.store_key(key));
      *size = found.size();
      found.copy(static_cast<char*>(value), capacity);
    });
  };
  host_.store_delete = [](void* context, const char* key, cohort_text* error) {
    const Transport& self = transport_of(context);
    return guarded(error, [&] { self.job_.control().send(Erase{self.store_key(key)}); });
  };
  host_.reduce = [](void* const* outputs, std::size_t output_count, const void* const* inputs,
                    std::size_t input_count, std::uint64_t count, int type, int op) {
    kernels().reduce({outputs, output_count}, {inputs, input_count}, count,
                     static_cast<DataType>(type), static_cast<Op>(op));
  };
}

void Transport::settle(Topology topology) {
  topology_ = std::move(topology);
  describe_to_host();
  settle();
}

void Transport::settle() {
  const cohort_plugin& table = backend_.table;
  const int rank = table.get_rank(instance_);
  const int size = table.get_world_size(instance_);
  const int local_rank = table.get_local_rank(instance_);
  // A backend that has its own world also has its own idea of a node.
  const bool local_rank_fits =
      backend_.has(COHORT_OWN_WORLD)
          ? local_rank >= 0 && local_rank < size
          : local_rank == topology_.local_rank || local_rank == job_.local_rank;
  if (rank != topology_.rank || size != topology_.size() || !local_rank_fits) {
    throw BackendFailure(fmt::format(
        "the backend {} takes this process for rank {} of {} (local rank {}), but it is rank {} of "
        "{} (local rank {})",
        quote(backend_.name), rank, size, local_rank, topology_.rank, topology_.size(),
        topology_.local_rank));
  }
  if (table.abort != nullptr)
    abort_ticket_ = job_.on_failure([this] { backend_.table.abort(instance_); });
  const cohort_capabilities own = own_capabilities();
  if (funnel_ == nullptr && (own.flags & needs_application_thread) != 0)
    funnel_ = std::make_shared<Funnel>(job_, (own.flags & needs_creating_thread) != 0);
  capabilities_ = shared_capabilities(own);
  std::copy_n(capabilities_.reductions, device_reductions_.size(), device_reductions_.begin());
  if (has(COHORT_STREAM_ORDERED)) {
    // A GPU library has its own way with NaN and averages. Host buffers get cohort's.
    for (unsigned type = COHORT_FLOAT16; type <= COHORT_FLOAT64; ++type) {
      capabilities_.reductions[type] &= bit(COHORT_SUM) | bit(COHORT_PRODUCT);
    }
  }
  settled_ = true;
}

cohort_capabilities Transport::own_capabilities() const {
  cohort_capabilities own = least_capabilities();
  if (backend_.table.capabilities != nullptr) backend_.table.capabilities(instance_, &own);
  own.operations |= mandatory;
  if (job_.settings.force_fallbacks) {
    own.operations &= mandatory | point_to_point;
    own.flags &= ~COHORT_CHECKS_SIGNATURES;
    for (unsigned type = 0; type < std::size(own.reductions); ++type) {
      own.reductions[type] &= type == COHORT_FLOAT32 ? bit(COHORT_SUM) : 0;
    }
  }
  if (own.max_bytes == 0) own.max_bytes = no_limit;
  if (own.max_bytes < sizeof(cohort_signature) * std::max(topology_.size(), 8)) {
    throw BackendFailure(
        fmt::format("the backend {} takes only {} bytes in a call, which is too few "
                    "for {} ranks",
                    quote(backend_.name), own.max_bytes, topology_.size()));
  }
  if (own.reduce_piece_bytes == 0) own.reduce_piece_bytes = no_limit;
  own.reduce_piece_bytes = std::clamp<std::uint64_t>(own.reduce_piece_bytes, 8, own.max_bytes);
  own.eager_bytes = std::min({own.eager_bytes, eager_limit, own.max_bytes / 2});
  return own;
}

// Through the store, since nothing is known yet about what the backend's own calls accept.
cohort_capabilities Transport::shared_capabilities(cohort_capabilities own) const {
  const auto fold = [](std::string& ours, const std::string& theirs) {
    auto common = decode<cohort_capabilities>(ours);
    keep_common(common, decode<cohort_capabilities>(theirs));
    ours = encode(common);
  };
  const std::string all = job_.store_fold(topology_.id + "/capabilities", topology_.rank,
                                          topology_.size(), encode(own), fold);
  keep_common(own, decode<cohort_capabilities>(all));  // The device stays this rank's.
  return own;
}

void Transport::submit_staged(const cohort_call& call) const { stage_to_device(*this, call); }

void Transport::submit_through_funnel(const cohort_call& call) const {
  const cohort_plugin& table = backend_.table;
  void* request = nullptr;
  const auto poll = [&] {
    cohort_text error;
    error.text[0] = '\0';
    int status = COHORT_PLUGIN_OK;
    if (request == nullptr) status = table.submit(instance_, &call, &request, &error);
    if (request != nullptr) {
      status = table.request_test(instance_, request, &error);
      if (status == COHORT_PLUGIN_PENDING) return false;
      table.request_free(instance_, request);
    }
    if (status != COHORT_PLUGIN_OK) raise(status, error);
    return true;
  };
  constexpr std::uint64_t small_count = 4 << 10;
  funnel_->run(std::ref(poll), std::max(call.input.count, call.output.count) <= small_count);
}

void Transport::poll() const {
  if (backend_.table.poll == nullptr) return;
  cohort_text error;
  const int status = backend_.table.poll(instance_, &error);
  if (status != COHORT_PLUGIN_OK) raise(status, error);
}

std::shared_ptr<void> Transport::allocate(std::size_t bytes) const {
  if (backend_.table.allocate == nullptr || job_.settings.force_fallbacks) {
    if (bytes == 0) return nullptr;
    void* data = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) throw_errno(fmt::format("cannot allocate {} bytes", bytes));
    return {data, [bytes](void* mapping) { ::munmap(mapping, bytes); }};
  }
  void* data = nullptr;
  void* handle = nullptr;
  cohort_text error{};
  const int status = backend_.table.allocate(instance_, bytes, &data, &handle, &error);
  if (status != COHORT_PLUGIN_OK) raise(status, error);
  return {data, [release = backend_.table.release, handle](void* /*data*/) {
            if (release != nullptr) release(handle);
          }};
}

void Transport::raise(int status, const cohort_text& error) const {
  if (status == COHORT_PLUGIN_MISMATCH) throw Disagreement();
  throw BackendFailure(backend_.name + ": " + error.text);
}

}  // namespace cohort::detail
