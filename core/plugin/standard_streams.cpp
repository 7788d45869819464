#include "plugin/standard_streams.hpp"

#include <dlfcn.h>

#include <iostream>
#include <mutex>

namespace cohort::detail {
namespace {

// Goes through the stream, not its buffer, because the program may replace the buffer.
template <class Char>
class ForwardingBuffer final : public std::basic_streambuf<Char> {
 public:
  explicit ForwardingBuffer(std::basic_ostream<Char>& target) : target_(target) {}

 private:
  using Traits = std::char_traits<Char>;

  std::streamsize xsputn(const Char* text, std::streamsize count) override {
    target_.write(text, count);
    return count;
  }
  Traits::int_type overflow(Traits::int_type letter) override {
    if (letter != Traits::eof()) target_.put(Traits::to_char_type(letter));
    return Traits::not_eof(letter);
  }
  int sync() override {
    target_.flush();
    return 0;
  }

  std::basic_ostream<Char>& target_;
};

// Like the standard streams themselves, these objects are never destroyed.
template <class Char>
void construct_if_shadowed(void* runtime, const char* symbol, std::basic_ostream<Char>& stream) {
  void* const original = ::dlsym(runtime, symbol);
  if (original == nullptr || original == &stream) return;
  // Otherwise libcohort was built on another C++ runtime than the program.
  if (::dlsym(RTLD_DEFAULT, symbol) != &stream) return;
  new (original) std::basic_ostream<Char>(new ForwardingBuffer<Char>(stream));
}

}  // namespace

void construct_shadowed_streams() {
  static std::once_flag once;
  std::call_once(once, [] {
    void* const runtime = ::dlopen("libstdc++.so.6", RTLD_LAZY | RTLD_NOLOAD);
    if (runtime == nullptr) return;
    construct_if_shadowed(runtime, "_ZSt4cout", std::cout);
    construct_if_shadowed(runtime, "_ZSt4cerr", std::cerr);
    construct_if_shadowed(runtime, "_ZSt4clog", std::clog);
    construct_if_shadowed(runtime, "_ZSt5wcout", std::wcout);
    construct_if_shadowed(runtime, "_ZSt5wcerr", std::wcerr);
    construct_if_shadowed(runtime, "_ZSt5wclog", std::wclog);
  });
}

}  // namespace cohort::detail
