// The plugin boundary: plugins from other headers and compilers, and one that a program links.

#include "cohort/dist_model.hpp"
#include "plugin/layout.h"
#include "support/check.hpp"
#include "support/ranks.hpp"

namespace cohort::test {
namespace {

void expect_conforms(const std::string& backend) {
  const Ended ended = run_check(backend, 3);
  EXPECT_EQ(ended.status, 0) << ended.output;
  EXPECT_THAT(ended.output,
              AllOf(ContainsRegex("all_gather +native"), ContainsRegex("reduce_scatter_v +derived"),
                    ContainsRegex("send +unsupported"), HasSubstr(": passed\n")));
}

TEST(Boundary, APluginInPlainCConforms) { expect_conforms("template_c"); }
TEST(Boundary, ATableShorterThanTheHostsLoads) { expect_conforms("shorter"); }
TEST(Boundary, ATableLongerThanTheHostsLoads) { expect_conforms("longer"); }
TEST(Boundary, APluginBuiltFromTheFirstHeaderConforms) { expect_conforms("frozen"); }

TEST(Boundary, APluginFromClangWithTheOtherStringAbiConforms) {
  const std::string plugin = test_plugins() + "/clang/libcohort_template.so";
  SKIP_UNLESS(std::filesystem::exists(plugin), "clang++");
  const std::string string_of_this_abi = "__cxx1112basic_string";
  ASSERT_GT(occurrences(read_file(build_dir() / "lib/libcohort.so"), string_of_this_abi), 0);
  ASSERT_EQ(occurrences(read_file(plugin), string_of_this_abi), 0);
  expect_conforms(plugin);
}

TEST(Boundary, NoFieldOrConstantOfTheFirstHeaderHasChanged) {
  std::size_t i = 0;
  for (; frozen_layout[i].name != nullptr; ++i) {
    EXPECT_EQ(current_layout[i].value, frozen_layout[i].value) << frozen_layout[i].name;
  }
  EXPECT_GT(i, 100);
}

// For one rank only.
class Lonely final : public DistModel {
 public:
  explicit Lonely(const Host& host) {
    if (host.setting("lonely_mood") == "bad") throw 42;
  }
  static BackendFacts probe() { return {.settings = "lonely_mood"}; }
  [[nodiscard]] int get_rank() const override { return 0; }
  [[nodiscard]] int get_local_rank() const override { return 0; }
  [[nodiscard]] int get_world_size() const override { return 1; }
  void all_reduce(const Call& call) override { broadcast(call); }
  void all_gather(const Call& call) override { broadcast(call); }
  void broadcast(const Call& call) override {
    if (call.input().count() == 0) return;
    std::memmove(call.output().data(), call.input().data(), call.input().size_bytes());
  }
  void barrier(const Call& /*call*/) override {}
  void finalize() override {}

  // Helpers that only share a name with an operation, and an override that is overloaded.
  void gather(int /*socket*/) {}
  void scatter(const Call& /*call*/) noexcept override {}
  void scatter(int /*socket*/) {}

 private:
  void reduce(int /*socket*/) {}
};

TEST(Registering, MakesALinkedBackendKnownWithItsSettings) {
  static const cohort_plugin table = make_plugin<Lonely>("lonely");
  cohort_text error{};
  ASSERT_EQ(cohort_register_plugin(&table, &error), COHORT_PLUGIN_OK) << error.text;
  {
    const Parallel parallel("lonely", {.settings = {{"lonely_mood", "good"}}});
    EXPECT_EQ(backend(), "lonely");
    EXPECT_EQ(all_reduce_value(2.5F), 2.5F);
    EXPECT_EQ(world().support(Operation::broadcast), Support::native);
    EXPECT_EQ(world().support(Operation::gather), Support::derived);
    EXPECT_EQ(world().support(Operation::reduce), Support::derived);
    EXPECT_EQ(world().support(Operation::scatter), Support::native);
  }
  EXPECT_THAT(error_of([] { Parallel("lonely", {.settings = {{"lonely_mood", "bad"}}}); }),
              HasSubstr("not a std::exception"));
  EXPECT_THAT(error_of([] { Parallel("lonely", {.settings = {{"lonely_mod", "good"}}}); }),
              HasSubstr("lonely_mood"));
}

}  // namespace
}  // namespace cohort::test
