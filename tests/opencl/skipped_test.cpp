// Takes the place of the tests of the opencl backend where they cannot be built.
#include "support/ranks.hpp"

namespace cohort::test {
namespace {

TEST(Opencl, IsTestedOnPocl) { SKIP_UNLESS(false, "OpenCL's headers and loader, and PoCL"); }

}  // namespace
}  // namespace cohort::test
