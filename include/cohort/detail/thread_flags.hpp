// Capability flags by which the MPI plugins tell core that MPI runs below MPI_THREAD_MULTIPLE. They
// are not part of the plugin interface, and take its highest bits.
#pragma once

#include <cstdint>

namespace cohort::detail {

/// The backend may be called only by one of the application's own threads, and only while that
/// thread is inside a call to cohort. This holds for the world's instance and for its groups. Given
/// a `request`, `submit` starts the call and does not wait; `request_test` advances it, and
/// `request_free` is called after it has ended.
inline constexpr std::uint32_t needs_application_thread = 1U << 31U;

/// Together with `needs_application_thread`: only the thread that created the world's instance may
/// call the backend.
inline constexpr std::uint32_t needs_creating_thread = 1U << 30U;

}  // namespace cohort::detail
