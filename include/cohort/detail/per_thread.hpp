// An object for each thread that stays usable while the process exits.
#pragma once

#include <utility>

namespace cohort::detail {

/// Like `thread_local T`, with one object for each `Tag`. The main thread's `thread_local` objects
/// are destroyed before static ones, whose destructors may still make calls. Such a call gets a new
/// object, which is never freed.
template <class T, class Tag = T>
T& per_thread() {
  thread_local T* object = nullptr;
  if (object == nullptr) [[unlikely]] {
    struct Owner {
      ~Owner() { delete std::exchange(object, nullptr); }
    };
    thread_local const Owner owner;
    object = new T();
  }
  return *object;
}

}  // namespace cohort::detail
