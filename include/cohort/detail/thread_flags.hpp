// Capability flags by which the MPI plugins tell core that MPI runs below MPI_THREAD_MULTIPLE. They
// are not part of the plugin interface, and take its highest bits.
#pragma once

#include <cstdint>

namespace cohort::detail {

/// Only a thread of the application may call the world's instance and its groups, and only while
/// that thread is in a call to cohort. Given a `request`, `submit` starts the call and does not
/// wait; `request_test` advances it, and `request_free` follows its end.
inline constexpr std::uint32_t needs_application_thread = 1U << 31U;

/// With the above: only the thread that created the world's instance may.
inline constexpr std::uint32_t needs_creating_thread = 1U << 30U;

}  // namespace cohort::detail
