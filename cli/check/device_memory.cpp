#include "check/device_memory.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "cohort/device.hpp"
#include "cohort/world.hpp"
#include "device/device_runtime.hpp"

namespace cohort::check {
namespace {

using detail::DeviceRuntime;

struct Twins {
  std::size_t capacity;
  DeviceRuntime::Owned pinned;
  DeviceRuntime::Owned on_device;
};

class DeviceMemory final : public Memory {
 public:
  std::unique_ptr<Block> block(std::size_t size) override {
    return std::make_unique<DeviceBlock>(*this, unused_twins(size), size);
  }
  std::unique_ptr<Block> allocated_block(const Communicator& comm, std::size_t size) override {
    DeviceAllocation allocation = comm.allocate_device<std::byte>(size);
    return std::make_unique<DeviceBlock>(*this, unused_twins(size), std::move(allocation));
  }
  [[nodiscard]] void* stream() const override { return stream_.get(); }
  [[nodiscard]] bool is_reduced_on_device() const override { return is_stream_ordered_; }

 private:
  class DeviceBlock final : public Block {
   public:
    DeviceBlock(DeviceMemory& memory, const std::shared_ptr<Twins>& twins, std::size_t size)
        : Block({twins, static_cast<std::byte*>(twins->pinned.get())}, size),
          memory_(memory),
          data_(static_cast<std::byte*>(twins->on_device.get())) {}
    // The allocation takes the place of the twin on the device.
    DeviceBlock(DeviceMemory& memory, const std::shared_ptr<Twins>& twins,
                DeviceAllocation allocation)
        : DeviceBlock(memory, twins, allocation.size_bytes()) {
      data_ = static_cast<std::byte*>(allocation.data());
      allocation_ = std::move(allocation);
    }

    [[nodiscard]] std::byte* data() const override { return data_; }
    [[nodiscard]] Device device() const override { return memory_.runtime_.device(); }
    // It does not wait, so an operation that ignores its stream reads stale data.
    void upload() override {
      memory_.runtime_.copy_to_device(data_, host(), size(), memory_.stream());
    }
    void download() override {
      memory_.runtime_.copy_to_host(host(), data_, size(), memory_.stream());
      memory_.runtime_.synchronize(memory_.event_, memory_.stream());
    }

   private:
    DeviceMemory& memory_;
    std::byte* data_;
    DeviceAllocation allocation_;
  };

  // Nothing is freed between the cases, because that would wait for the calls in flight.
  std::shared_ptr<Twins> unused_twins(std::size_t size) {
    constexpr std::size_t step = 1 << 20;
    const std::size_t capacity = size < step ? std::bit_ceil(std::max<std::size_t>(size, 4096))
                                             : (size + step - 1) / step * step;
    for (const auto& twins : kept_) {
      if (twins->capacity == capacity && twins.use_count() == 1) return twins;
    }
    return kept_.emplace_back(std::make_shared<Twins>(
        Twins{capacity, runtime_.new_pinned_memory(capacity), runtime_.new_memory(capacity)}));
  }

  bool is_stream_ordered_ = device().kind != Device::Kind::cpu;
  DeviceRuntime runtime_{backend_accelerator(), select_device()};
  DeviceRuntime::Owned stream_ = runtime_.new_stream();
  DeviceRuntime::Owned event_ = runtime_.new_event();
  std::vector<std::shared_ptr<Twins>> kept_;
};

}  // namespace

std::unique_ptr<Memory> make_device_memory() { return std::make_unique<DeviceMemory>(); }

}  // namespace cohort::check
