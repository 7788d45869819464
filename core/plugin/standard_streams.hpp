// Keeps std::cout and its kin usable in a library that is loaded with RTLD_DEEPBIND.
#pragma once

namespace cohort::detail {

/// A program that names `std::cout` usually holds that object itself, by a copy relocation, and the
/// one in libstdc++ is then never constructed. RTLD_DEEPBIND binds a library to the latter. This
/// constructs each such output stream, so that it writes to the program's.
void construct_shadowed_streams();

}  // namespace cohort::detail
