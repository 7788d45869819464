// Workers that start by executing the program again. Use them where a fork is unsafe, because the
// parent has threads or has started CUDA.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>

#include "cohort/codec.hpp"

namespace cohort {

class Parallel;

namespace detail {

using WorkerBody = std::function<std::string(int local_rank, std::string_view arguments)>;
COHORT_API void register_worker(const std::string& name, WorkerBody body);

// Calls `fn` and returns its encoded result, which is empty for void.
template <class Fn>
std::string encode_result(const Fn& fn) {
  using Result = std::remove_cvref_t<decltype(fn())>;
  if constexpr (std::is_void_v<Result>) {
    fn();
    return {};
  } else {
    return encode<Owned<Result>>(fn());
  }
}

}  // namespace detail

/// A function that `Parallel::run` starts in fresh copies of the program instead of forks. Define
/// it at namespace scope, under a name of its own, and call `run_if_worker()` first in `main`:
///
///     double train(int local_rank, const std::string& data);
///     const cohort::Worker train_worker("train", train);
///
/// The arguments and the result need a `Codec`.
template <class Result, class... Args>
class Worker {
 public:
  /// Registers `fn` under `name`. `Parallel::run` throws `Error` if two workers share that name.
  Worker(std::string name, Result (*fn)(int, Args...)) : name_(std::move(name)), function_(fn) {
    detail::register_worker(name_, [fn](int local_rank, std::string_view bytes) {
      auto arguments = detail::decode<Arguments>(bytes);
      const auto call = [&](auto&... values) { return fn(local_rank, values...); };
      return detail::encode_result([&] { return std::apply(call, arguments); });
    });
  }

 private:
  friend class Parallel;

  using Arguments = std::tuple<detail::Owned<std::remove_cvref_t<Args>>...>;

  std::string name_;
  Result (*function_)(int, Args...);
};

/// In a process that was started for a `Worker`, runs that worker and exits. In any other process
/// it returns at once.
COHORT_API void run_if_worker();

}  // namespace cohort
