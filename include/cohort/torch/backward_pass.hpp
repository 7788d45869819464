// Tells the reducers when a backward pass begins, nests, ends and fails. Not public.
//
// A "pass" is one outermost call of `backward`, with all the calls nested in it, such as those of
// activation checkpointing. Autograd's hooks cannot delimit a pass: they see neither the call
// around a nested one nor an exception that comes before the first gradient. So cohort installs
// itself as libtorch's default autograd engine, and forwards each call to the previous engine.
#pragma once

#include <c10/util/ThreadLocalDebugInfo.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>
#include <unordered_set>
#include <utility>
#include <vector>

#include "cohort/communicator.hpp"

namespace cohort::detail {

// The first line of an exception's message, without cohort's prefix, for showing on other ranks. It
// is never empty.
inline std::string cause_of(const std::exception_ptr& error) {
  std::string_view text;
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& known) {
    text = known.what();
  } catch (...) {
    text = {};
  }
  if (constexpr std::string_view prefix = "cohort: "; text.starts_with(prefix)) {
    text.remove_prefix(prefix.size());
  }
  text = text.substr(0, text.find('\n'));
  return std::string(text.empty() ? "an exception without a message" : text);
}

// An object that exchanges gradients with other ranks, and is told of the passes that its thread
// runs. `Reducer` and `ShardedReducer` are the implementations.
class PassObserver {
 public:
  using List = std::vector<std::shared_ptr<PassObserver>>;

  explicit PassObserver(const Communicator& comm) : ranks_(world_ranks_of(comm)) {}
  PassObserver(const PassObserver&) = delete;
  PassObserver& operator=(const PassObserver&) = delete;
  virtual ~PassObserver() = default;

  // Whether the optimiser has stepped and the gradients are not yet zeroed. A training loop runs no
  // pass for this observer at that point, so a pass that fails then was another model's.
  virtual bool is_between_steps() = 0;
  // A pass begins, which may or may not reach this observer's parameters.
  virtual void on_pass_begin() = 0;
  // A pass that has reached this observer's parameters starts a nested backward.
  virtual void on_nested_backward() = 0;
  // The pass is over. This is also called after `abort_exchange`.
  virtual void on_pass_end() = 0;
  // Uses one exchange to tell the other ranks of a failure, without waiting for them. `cause` is
  // empty if the failure was another rank's. An observer that is not `involved` in the failure
  // keeps the gradients and the count of passes of its current step.
  virtual void abort_exchange(const std::string& cause, bool involved) noexcept = 0;
  // Whether this observer has a hook on the parameter.
  [[nodiscard]] virtual bool trains(const at::Tensor& parameter) const = 0;

  // The live observers in the order of their creation, which is the same on all ranks.
  static List all() {
    const std::lock_guard lock(registry().mutex);
    List observers;
    for (const auto& observer : registry().observers) {
      if (auto live = observer.lock()) observers.push_back(std::move(live));
    }
    return observers;
  }

 protected:
  static void register_observer(const std::shared_ptr<PassObserver>& observer) {
    const std::lock_guard lock(registry().mutex);
    std::erase_if(registry().observers, [](const auto& other) { return other.expired(); });
    registry().observers.push_back(observer);
  }

  [[nodiscard]] bool has_ranks_of(const Communicator& comm) const {
    return ranks_ == world_ranks_of(comm);
  }

  // The ranks may disagree on which observers a failed pass would have reached. To keep their calls
  // matched, a failure aborts one exchange of every related observer, which means every one with
  // the same ranks and the same thread.
  [[nodiscard]] bool is_related_to(const PassObserver& other) const {
    return ranks_ == other.ranks_ && thread_.load() == other.thread_.load();
  }

  void abort_related_exchanges(const std::string& cause) const {
    for (const auto& other : all()) {
      if (other.get() != this && other->is_related_to(*this)) other->abort_exchange(cause, false);
    }
  }

 private:
  friend class BackwardPass;

  static std::vector<int> world_ranks_of(const Communicator& comm) {
    std::vector<int> ranks(comm.get_world_size());
    for (int rank = 0; rank < comm.get_world_size(); ++rank) ranks[rank] = comm.to_world_rank(rank);
    return ranks;
  }

  struct Registry {
    std::mutex mutex;
    std::vector<std::weak_ptr<PassObserver>> observers;
  };
  static Registry& registry() {
    static auto* const instance = new Registry;  // A backward may run while the process exits.
    return *instance;
  }

  std::vector<int> ranks_;
  std::atomic<bool> was_in_nested_pass_ = false;
  // The thread that ran this observer's latest pass.
  std::atomic<std::thread::id> thread_ = std::this_thread::get_id();
};

// The state of one pass. It derives from `DebugInfoBase` because autograd hands such an object to
// every thread that works on the pass, where `current` finds it.
class BackwardPass final : public c10::DebugInfoBase {
 public:
  BackwardPass() = default;
  BackwardPass(const BackwardPass&) = delete;
  BackwardPass& operator=(const BackwardPass&) = delete;
  ~BackwardPass() override {
    if (!is_over_) fail("an exception in backward", {});
  }

  // Puts cohort's engine in front of libtorch's own, once. If the default engine is another one,
  // such as Python's, it is left in place.
  static void install_engine() {
    static const Engine* const engine = Engine::install();
    static_cast<void>(engine);
  }

  // The pass that the calling hook runs in. Null if it did not come through cohort's engine.
  static BackwardPass* current() {
    return static_cast<BackwardPass*>(c10::ThreadLocalDebugInfo::get(info_kind()));
  }

  // Makes a `BackwardPass` for a running backward that did not come through cohort's engine.
  // Autograd owns it through a callback. If that backward throws, autograd drops the callback
  // without running it, and the destructor reports the failure.
  static std::shared_ptr<BackwardPass> adopt_running_backward() {
    auto pass = std::make_shared<BackwardPass>();
    torch::autograd::Engine::get_default_engine().queue_callback([pass] {
      if (torch::autograd::get_current_node() == nullptr) return pass->end();
      const std::string cause = "a nested backward needs an outermost one that is called from C++";
      pass->fail(cause, {});
      throw Error(cause);
    });
    return pass;
  }

  // An observer calls this when it gets its first gradient of this pass.
  void enter(std::shared_ptr<PassObserver> observer) {
    const std::lock_guard lock(mutex_);
    observer->thread_ = thread_;
    entered_.push_back(std::move(observer));
  }

  // Whether a nested backward has begun, so that any parameter may get several gradients.
  [[nodiscard]] bool has_nested() const { return has_nested_; }

 private:
  // The observers that a failed pass affects.
  struct Affected {
    PassObserver::List involved;  // The pass has reached their parameters, or would have.
    PassObserver::List possible;  // Those, and the ones that a checkpointed segment may hide.
  };

  class Engine final : public torch::autograd::Engine {
   public:
    using Base = torch::autograd::Engine;

    static Engine* install() {
      // Another shared library of the program may have installed its copy of this class.
      Base& present = get_default_engine();
      if (typeid(present) != typeid(Base) && typeid(present) != typeid(Engine)) return nullptr;
      static auto* const instance = new Engine(present);
      torch::autograd::set_default_engine_stub([]() -> Base& { return *instance; });
      return instance;
    }

    torch::autograd::variable_list execute(const torch::autograd::edge_list& roots,
                                           const torch::autograd::variable_list& inputs,
                                           bool keep_graph, bool create_graph, bool accumulate_grad,
                                           const torch::autograd::edge_list& outputs) override {
      const auto run = [&] {
        return inner_.execute(roots, inputs, keep_graph, create_graph, accumulate_grad, outputs);
      };
      if (BackwardPass* outer = current(); outer != nullptr && accumulate_grad) outer->nest();
      if (current() != nullptr || torch::autograd::get_current_graph_task_id() != -1) return run();

      const auto pass = std::make_shared<BackwardPass>();
      torch::autograd::variable_list results;
      try {
        pass->begin();
        const c10::DebugInfoGuard inside(info_kind(), pass);
        results = run();
      } catch (...) {
        // `autograd::grad` writes no gradient of its own, whatever its graph holds.
        pass->fail(cause_of(std::current_exception()),
                   accumulate_grad ? roots : torch::autograd::edge_list());
        throw;
      }
      pass->end();
      return results;
    }

   private:
    explicit Engine(Base& inner) : inner_(inner) {}

    Base& inner_;
  };

  template <class Kind = c10::DebugInfoKind>
  static Kind info_kind() {
    if constexpr (std::is_enum_v<Kind>) {
      // Older versions of libtorch have an enum that counts from 0.
      return static_cast<Kind>(0xC0);
    } else {
      static constexpr std::string_view name = "cohort";
      return Kind(&name);
    }
  }

  [[nodiscard]] PassObserver::List entered() {
    const std::lock_guard lock(mutex_);
    return entered_;
  }

  // `enter` assigns an observer to this pass's thread, so these include all that have entered.
  [[nodiscard]] PassObserver::List observers_of_thread() const {
    PassObserver::List observers = PassObserver::all();
    std::erase_if(observers,
                  [&](const auto& observer) { return observer->thread_.load() != thread_; });
    return observers;
  }

  void begin() {
    begun_ = observers_of_thread();
    for (const auto& observer : begun_) observer->on_pass_begin();
  }

  void nest() {
    if (has_nested_.exchange(true)) return;
    for (const auto& observer : entered()) observer->on_nested_backward();
  }

  // Every observer is called even if one throws, since the other ranks wait for each one's
  // exchange.
  void end() {
    is_over_ = true;
    const PassObserver::List entered = std::exchange(entered_, {});
    const PassObserver::List begun = std::exchange(begun_, {});
    for (const auto& observer : entered) {
      if (has_nested_) observer->was_in_nested_pass_ = true;
    }
    std::exception_ptr first_error;
    for (const auto& observer : PassObserver::all()) {
      if (std::ranges::count(entered, observer) + std::ranges::count(begun, observer) == 0)
        continue;
      try {
        observer->on_pass_end();
      } catch (...) {
        if (!first_error) first_error = std::current_exception();
      }
    }
    if (first_error) std::rethrow_exception(first_error);
  }

  void fail(const std::string& cause, const torch::autograd::edge_list& roots) noexcept {
    const Affected affected = find_affected(roots);
    for (const auto& observer : PassObserver::all()) {
      const auto is_linked = [&](const auto& other) { return observer->is_related_to(*other); };
      if (std::ranges::any_of(affected.possible, is_linked)) {
        observer->abort_exchange(cause, std::ranges::count(affected.involved, observer) != 0);
      }
    }
    end();  // No observer has an exchange left to make, so this does not throw.
  }

  // Walks the graph from `roots` to find the observers whose parameters it contains.
  Affected find_affected(const torch::autograd::edge_list& roots) {
    const PassObserver::List observers = PassObserver::all();
    PassObserver::List involved = entered();
    bool may_hide_parameters = false;
    std::unordered_set<const torch::autograd::Node*> seen{nullptr};
    for (torch::autograd::edge_list edges = roots; !edges.empty();) {
      const torch::autograd::Node* node = edges.back().function.get();
      edges.pop_back();
      if (!seen.insert(node).second) continue;
      edges.insert(edges.end(), node->next_edges().begin(), node->next_edges().end());
      // A custom function may be a checkpointed segment, whose parameters are not in the graph. Its
      // node is a CppNode<T>. Those have no base class of their own, so only the name identifies
      // one.
      may_hide_parameters |= node->name().find("CppNode") != std::string::npos;
      const auto* leaf = dynamic_cast<const torch::autograd::AccumulateGrad*>(node);
      for (const auto& observer : observers) {
        if (leaf == nullptr || !observer->trains(leaf->variable)) continue;
        observer->thread_ = thread_;
        if (std::ranges::count(involved, observer) == 0) involved.push_back(observer);
      }
    }
    Affected affected{involved, involved};
    if (!may_hide_parameters) return affected;
    for (const auto& observer : observers_of_thread()) {
      if (observer->was_in_nested_pass_ || (involved.empty() && !observer->is_between_steps())) {
        affected.possible.push_back(observer);
      }
    }
    if (involved.empty()) affected.involved = affected.possible;
    return affected;
  }

  std::thread::id thread_ = std::this_thread::get_id();
  PassObserver::List begun_;
  std::mutex mutex_;  // Hooks run on autograd's threads.
  PassObserver::List entered_;
  std::atomic<bool> has_nested_ = false;
  bool is_over_ = false;
};

}  // namespace cohort::detail
