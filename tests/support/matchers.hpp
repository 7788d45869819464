// GoogleMock's matchers that tests name without their namespace.
#pragma once

#include <gmock/gmock.h>

namespace cohort::test {

using testing::AllOf;
using testing::ContainsRegex;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;
using testing::UnorderedElementsAre;

}  // namespace cohort::test
