// Makes a plugin call its C++ library as it is loaded.
namespace vendor {
void greet();
}

[[gnu::constructor]] static void greet_at_load() { vendor::greet(); }
