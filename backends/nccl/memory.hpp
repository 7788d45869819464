// Device memory that NCCL allocates and registers, so that it can skip its own buffers.
#pragma once

#include <cstddef>
#include <memory>

#include "backends/nccl/family.hpp"

namespace cohort::nccl {

/// Memory that is registered with the communicator, or plain memory before NCCL 2.19. It is null
/// for 0 bytes. Any thread may release it, also after the communicator has ended. A failure leaves
/// the communicator usable.
std::shared_ptr<void> allocate_registered(const Membership& membership, std::size_t bytes);

}  // namespace cohort::nccl
