// Settings as people type them.
#include <fmt/format.h>

#include "settings/settings.hpp"
#include "support/launching.hpp"

namespace cohort::test {
namespace {

TEST(Typed, BlanksQuotesAndCaseChangeNoSetting) {
  for (const std::string_view form : {"{} ", " {}", "{}\r", "\"{}\"", "'{}'\r\n"}) {
    const auto typed = [&](const char* value) { return fmt::format(fmt::runtime(form), value); };
    const Environment variables{
        {"COHORT_TIMEOUT", typed("30S")},  {"COHORT_GRACE", typed("2 Min")},
        {"COHORT_NNODES", typed("010")},   {"COHORT_CHECKS", typed("Off")},
        {"COHORT_LOG", typed("DEBUG")},    {"COHORT_TOKEN", typed("Ab")},
        {"COHORT_TRACE", typed("A.json")}, {"COHORT_MASTER_ADDR", typed("tcp://a:7")}};
    const Options options{.settings = {{"timeout", typed("30 seconds")}, {"nnodes", typed("+10")}}};
    for (const auto& settings :
         {detail::resolve_settings({}, variables), detail::resolve_settings(options, variables)}) {
      EXPECT_EQ(std::tuple(settings.timeout.count(), settings.grace.count(), settings.nnodes,
                           settings.checks, settings.log.level),
                std::tuple(30, 120, 10, false, COHORT_LOG_DEBUG));
      EXPECT_EQ(
          std::tuple(settings.token, settings.trace, settings.master_addr, settings.master_port),
          std::tuple("Ab", "A.json", "a", 7));
    }
  }
}

TEST(Typed, ASwitchIsNotATracesFileName) {
  for (const char* off : {"off", "0", "False", "no", "none", "disabled"}) {
    EXPECT_FALSE(detail::resolve_settings({}, {{"COHORT_TRACE", off}}).trace) << off;
  }
  EXPECT_EQ(detail::resolve_settings({}, {{"COHORT_TRACE", "1"}}).trace, "cohort-trace.json");
  EXPECT_EQ(detail::resolve_settings({}, {{"COHORT_TRACE", "~/a"}}).trace,
            detail::current_environment()["HOME"] + "/a");
}

TEST(Typed, DeviceIdsAreReadAsPeopleListThem) {
  const auto read = [](const char* text) {
    return detail::resolve_settings({}, {{"COHORT_DEVICE_IDS", text}}).device_ids;
  };
  for (const char* text : {"3,1", " 3, 1\r", "\"3 1\"", "[3, 1]", "cuda:3,cuda:1", "03,1,"}) {
    EXPECT_THAT(read(text), ElementsAre(3, 1)) << text;
  }
  EXPECT_THAT(read("Auto"), IsEmpty());
  for (const char* text : {"-1", "0-3", "0:3", "cuda", "1.5", "GPU-8f2a", "3;1"}) {
    EXPECT_THAT(error_of([&] { read(text); }), HasSubstr("COHORT_DEVICE_IDS is")) << text;
  }
}

TEST(Typed, BindTakesOtherLaunchersWordsIfTheyMeanTheSame) {
  using detail::Bind;
  const auto read = [](const char* text) {
    return detail::resolve_settings({.settings = {{"bind", text}}}, {}).bind;
  };
  for (const char* text : {"cores", "Core", " CORES\r", "on", "1", "true"})
    EXPECT_EQ(read(text), Bind::cores) << text;
  for (const char* text : {"numa", "NUMA", "numa-node", "numa_nodes", "ldoms"})
    EXPECT_EQ(read(text), Bind::numa) << text;
  for (const char* text : {"none", "None", "off", "0", "no", ""})
    EXPECT_EQ(read(text), Bind::none) << text;
  for (const char* text : {"socket", "node", "hwthread", "0-3", "2", "-1", "-"})
    EXPECT_THAT(error_of([&] { read(text); }), HasSubstr("must be none, cores")) << text;
}

TEST(Typed, ABackendIsFoundInAnyCase) {
  expect_job(
      run_command(shell("launch_probe Auto nproc_per_node=2"), {{"COHORT_BACKEND", "SHM \r"}}),
      "shm", {0, 0});
  expect_job(run_command(shell("cohort run -n 2 launch_probe Shm")), "shm", {0, 0});
}

TEST(Typed, AVariableThatWasMeantAsASettingGetsAHint) {
  const Environment meant{
      {"COHORT_NPROC", "NPROC_PER_NODE"}, {"COHORT_NUM_PROCS", "NPROC_PER_NODE"},
      {"COHORT_LOG_LEVEL", "LOG"},        {"COHORT_TIMEOUT_SECONDS", "TIMEOUT"},
      {"COHORT_PORT", "MASTER_PORT"},     {"COHORT_PLUGIN_DIR", "PLUGIN_PATH"},
      {"cohort_timeout", "TIMEOUT"},      {"COHORT_TIMOUT", "TIMEOUT"},
      {"COHORT_BIND_TO", "BIND"},         {"COHORT_AFFINITY", "BIND"}};
  auto hints = detail::misspelt_variables(meant);
  for (const auto& [name, setting] : meant)
    EXPECT_THAT(hints[name], HasSubstr("\"COHORT_" + setting + '"')) << name;
  EXPECT_THAT(detail::misspelt_variables({{"COHORT_HOME", "/x"},
                                          {"COHORT_MAILBOX_TIMEOUT", "1"},
                                          {"COHORT_RUN_ID", "1"},
                                          {"COHORT_RUN_CPUS", "1"},
                                          {"COHORT_BIN", "/x"}}),
              IsEmpty());
  const Ended ended = run_command(shell("COHORT_NPROC=2 launch_probe shm"));
  expect_job(ended, "shm", {0});
  EXPECT_THAT(ended.output, HasSubstr("\"COHORT_NPROC\" is not one of cohort's"));
}

TEST(Typed, AKubernetesServicesPortStopsNoJobThatNeedsNone) {
  const Environment services{{"MASTER_PORT", "tcp://10.0.0.5:8080"},
                             {"COHORT_MASTER_PORT", "tcp://10.0.0.6:80"},
                             {"COHORT_MASTER_SERVICE_HOST", "10.0.0.6"}};
  expect_job(run_command(shell("launch_probe shm"), services), "shm", {0});
  for (const char* line :
       {"launch_probe shm nproc_per_node=2", "cohort run -n 2 launch_probe shm"}) {
    const Ended ended = run_command(shell(line), services);
    expect_job(ended, "shm", {0, 0});
    EXPECT_THAT(ended.output, Not(HasSubstr("warning")));
  }
}

}  // namespace
}  // namespace cohort::test
