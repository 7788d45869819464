// A C++ library that a plugin links. COPY names the build, since a process may hold a second one.
#include <iostream>

namespace vendor {

[[gnu::visibility("default"), gnu::noinline]] const char* copy() { return COPY; }

[[gnu::visibility("default")]] void greet() {
  std::cout << "out of " << copy() << ' ' << 1 << '\n' << std::flush;
  std::cerr << "err of " << copy() << '\n';
}

}  // namespace vendor

#ifdef HOLDS_GLOO
// Like libtorch, this build also exports a part of Gloo that does not fit the plugin's.
namespace gloo {
class BarrierOptions;
class Context {
 public:
  [[gnu::visibility("default")]] ~Context();
};
Context::~Context() { __builtin_trap(); }
[[gnu::visibility("default")]] void barrier(BarrierOptions& /*options*/) { __builtin_trap(); }
}  // namespace gloo
#endif
