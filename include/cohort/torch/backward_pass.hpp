// Tells the reducers where a backward pass begins, nests, ends and fails. None of it is public.
//
// A pass is one outermost call of `backward`, with all the calls nested in it. Autograd's hooks
// cannot delimit one: they see neither the call around a nested one nor an exception that comes
// before the first gradient. So cohort becomes libtorch's default engine, and forwards each call to
// the engine that was there.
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

// The first line of an exception's message, which is never empty.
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

// Something that exchanges gradients with other ranks, and so follows the passes of its thread.
class PassMember {
 public:
  using List = std::vector<std::shared_ptr<PassMember>>;

  explicit PassMember(const Communicator& comm) : ranks_(world_ranks_of(comm)) {}
  PassMember(const PassMember&) = delete;
  PassMember& operator=(const PassMember&) = delete;
  virtual ~PassMember() = default;

  // Whether the optimiser has stepped with gradients that are not zeroed yet, so that no pass of a
  // training loop can be meant for this member.
  virtual bool is_between_steps() = 0;
  // A pass begins, which may or may not reach this member's parameters.
  virtual void pass_begins() = 0;
  // The pass that this member has entered starts a nested backward.
  virtual void pass_nests() = 0;
  // The pass is over. This also follows `give_up`.
  virtual void pass_ends() = 0;
  // Spends one exchange on telling the other ranks of a failure, without waiting for them. `cause`
  // is empty if the failure was another rank's. A member that is not `involved` keeps its step.
  virtual void give_up(const std::string& cause, bool involved) noexcept = 0;
  [[nodiscard]] virtual bool trains(const at::Tensor& parameter) const = 0;

  // The live members in the order of their creation, which is the same on all ranks.
  static List all() {
    const std::lock_guard lock(registry().mutex);
    List members;
    for (const auto& member : registry().members) {
      if (auto live = member.lock()) members.push_back(std::move(live));
    }
    return members;
  }

 protected:
  static void add(const std::shared_ptr<PassMember>& member) {
    const std::lock_guard lock(registry().mutex);
    std::erase_if(registry().members, [](const auto& other) { return other.expired(); });
    registry().members.push_back(member);
  }

  [[nodiscard]] bool has_ranks_of(const Communicator& comm) const {
    return ranks_ == world_ranks_of(comm);
  }

  // Which members a failed pass would have reached can look different from rank to rank. So each
  // failure costs one exchange of every member that has the same ranks and the same thread.
  [[nodiscard]] bool fails_with(const PassMember& other) const {
    return ranks_ == other.ranks_ && thread_.load() == other.thread_.load();
  }

  void give_up_others(const std::string& cause) const {
    for (const auto& other : all()) {
      if (other.get() != this && other->fails_with(*this)) other->give_up(cause, false);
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
    std::vector<std::weak_ptr<PassMember>> members;
  };
  static Registry& registry() {
    static auto* const instance = new Registry;  // A backward may run while the process exits.
    return *instance;
  }

  std::vector<int> ranks_;
  std::atomic<bool> was_in_nested_pass_ = false;
  std::atomic<std::thread::id> thread_ = std::this_thread::get_id();  // It ran the latest pass.
};

// Autograd carries a `DebugInfoBase` to every thread that works for the pass.
class BackwardPass final : public c10::DebugInfoBase {
 public:
  BackwardPass() = default;
  BackwardPass(const BackwardPass&) = delete;
  BackwardPass& operator=(const BackwardPass&) = delete;
  ~BackwardPass() override {
    if (!is_over_) fail("an exception in backward", {});
  }

  // Puts cohort's engine in front of libtorch's own. Another one, such as Python's, stays.
  static void watch_engine() {
    static const Engine* const engine = Engine::install();
    static_cast<void>(engine);
  }

  // The pass that the calling hook runs in. Null if it did not come through cohort's engine.
  static BackwardPass* current() {
    return static_cast<BackwardPass*>(c10::ThreadLocalDebugInfo::get(info_kind()));
  }

  // Makes a pass of a backward that did not come through cohort's engine. Autograd owns the result,
  // and drops it without running the callback if that backward throws.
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

  // For a member that has got its first gradient of this pass.
  void enter(std::shared_ptr<PassMember> member) {
    const std::lock_guard lock(mutex_);
    member->thread_ = thread_;
    entered_.push_back(std::move(member));
  }

  // Whether a nested backward has begun, so that any parameter may get several gradients.
  [[nodiscard]] bool has_nested() const { return has_nested_; }

 private:
  // The members that a pass has reached, or would have.
  struct Reach {
    PassMember::List involved;
    PassMember::List possible;  // These too, and those that a checkpointed segment may hide.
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
      return static_cast<Kind>(0xC0);  // Older versions number the kinds, from 0 up.
    } else {
      static constexpr std::string_view name = "cohort";
      return Kind(&name);
    }
  }

  [[nodiscard]] PassMember::List entered() {
    const std::lock_guard lock(mutex_);
    return entered_;
  }

  // Entering moves a member to this thread, so these include all that have entered.
  [[nodiscard]] PassMember::List members_of_thread() const {
    PassMember::List members = PassMember::all();
    std::erase_if(members, [&](const auto& member) { return member->thread_.load() != thread_; });
    return members;
  }

  void begin() {
    begun_ = members_of_thread();
    for (const auto& member : begun_) member->pass_begins();
  }

  void nest() {
    if (has_nested_.exchange(true)) return;
    for (const auto& member : entered()) member->pass_nests();
  }

  // Every member gets its turn even if one throws, since other ranks wait for each.
  void end() {
    is_over_ = true;
    const PassMember::List entered = std::exchange(entered_, {});
    const PassMember::List begun = std::exchange(begun_, {});
    for (const auto& member : entered) {
      if (has_nested_) member->was_in_nested_pass_ = true;
    }
    std::exception_ptr first_error;
    for (const auto& member : PassMember::all()) {
      if (std::ranges::count(entered, member) + std::ranges::count(begun, member) == 0) continue;
      try {
        member->pass_ends();
      } catch (...) {
        if (!first_error) first_error = std::current_exception();
      }
    }
    if (first_error) std::rethrow_exception(first_error);
  }

  void fail(const std::string& cause, const torch::autograd::edge_list& roots) noexcept {
    const Reach reached = reach(roots);
    for (const auto& member : PassMember::all()) {
      const auto is_linked = [&](const auto& other) { return member->fails_with(*other); };
      if (std::ranges::any_of(reached.possible, is_linked)) {
        member->give_up(cause, std::ranges::count(reached.involved, member) != 0);
      }
    }
    end();  // No member has an exchange left to make, so nothing is thrown.
  }

  Reach reach(const torch::autograd::edge_list& roots) {
    const PassMember::List members = PassMember::all();
    PassMember::List involved = entered();
    bool may_hide_parameters = false;
    std::unordered_set<const torch::autograd::Node*> seen{nullptr};
    for (torch::autograd::edge_list edges = roots; !edges.empty();) {
      const torch::autograd::Node* node = edges.back().function.get();
      edges.pop_back();
      if (!seen.insert(node).second) continue;
      edges.insert(edges.end(), node->next_edges().begin(), node->next_edges().end());
      // A custom function may be a checkpointed segment, whose parameters are not in the graph.
      may_hide_parameters |= node->name().find("CppNode") != std::string::npos;
      const auto* leaf = dynamic_cast<const torch::autograd::AccumulateGrad*>(node);
      for (const auto& member : members) {
        if (leaf == nullptr || !member->trains(leaf->variable)) continue;
        member->thread_ = thread_;
        if (std::ranges::count(involved, member) == 0) involved.push_back(member);
      }
    }
    Reach reached{involved, involved};
    if (!may_hide_parameters) return reached;
    for (const auto& member : members_of_thread()) {
      if (member->was_in_nested_pass_ || (involved.empty() && !member->is_between_steps())) {
        reached.possible.push_back(member);
      }
    }
    if (involved.empty()) reached.involved = reached.possible;
    return reached;
  }

  std::thread::id thread_ = std::this_thread::get_id();
  PassMember::List begun_;
  std::mutex mutex_;  // Hooks run on autograd's threads.
  PassMember::List entered_;
  std::atomic<bool> has_nested_ = false;
  bool is_over_ = false;
};

}  // namespace cohort::detail
