// The trace of a job, its summary, and the file that holds it.
#include <csignal>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>
#include <thread>

#include "support/capture.hpp"
#include "support/command.hpp"
#include "support/ranks.hpp"
#include "support/resources.hpp"

namespace cohort::test {
namespace {

using namespace std::chrono_literals;
using nlohmann::json;

std::vector<json> events_named(const std::filesystem::path& path, const std::string& name) {
  const json trace = json::parse(read_file(path));
  std::vector<json> found;
  for (const json& event : trace.at("traceEvents")) {
    if (event.at("name") == name) found.push_back(event);
  }
  return found;
}

void rank_1_is_late(int rank) {
  std::vector<float> data(1000);
  barrier();
  if (rank == 1) std::this_thread::sleep_for(500ms);
  all_reduce(data);
  all_reduce_async(data).wait();
}

class TraceOn : public testing::TestWithParam<std::string> {};

TEST_P(TraceOn, ShowsWhoWaitedForWhom) {
  const TempDir folder;
  const auto path = folder.path() / "trace.json";
  const Options options{.settings = {{"trace", path}, {"summary", "on"}}};
  const std::string errors = stderr_of([&] { on_ranks(GetParam(), 3, rank_1_is_late, options); });
  EXPECT_EQ(occurrences(errors, "summary"), 1) << errors;
  EXPECT_THAT(errors, ContainsRegex("all_reduce +2 +8000 +0\\.[1-9]"));
  EXPECT_THAT(errors, HasSubstr("slowest: rank 1"));

  EXPECT_EQ(events_named(path, "process_name").size(), 3U);
  const std::vector<json> calls = events_named(path, "all_reduce");
  ASSERT_EQ(calls.size(), 6U);
  EXPECT_EQ(calls[0]["args"]["bytes"], 4000);
  EXPECT_THAT(calls[0]["args"]["file"].get<std::string>(), HasSubstr("trace_test.cpp"));
  std::multiset<int> waited;
  for (const json& wait : events_named(path, "waiting for rank 1")) {
    if (wait["dur"] > 200'000) waited.insert(wait["pid"].get<int>());
  }
  EXPECT_THAT(waited, ElementsAre(0, 2));
}

INSTANTIATE_TEST_SUITE_P(Each, TraceOn, testing::ValuesIn(backends()), backend_name);

TEST(Trace, KeepsNamesAsTextAndCarriesALongRun) {
  const TempDir folder;
  const auto path = folder.path() / "trace.json";
  const auto body = [](int /*rank*/) {
    std::vector<float> data(10);
    Coordinator().all_reduce("a\"},\n\\é\xff", data).wait();
  };
  on_ranks("shm", 2, body, {.settings = {{"trace", path}}});
  EXPECT_EQ(events_named(path, "a\"},\n\\é\uFFFD").size(), 4U);
  EXPECT_EQ(events_named(path, "NEGOTIATE_ALLREDUCE").size(), 4U);

  // More than one value of the store holds, and more than a rank keeps.
  const auto many = [](int /*rank*/) {
    for (int i = 0; i < 260'000; ++i) barrier();
  };
  const std::string errors =
      stderr_of([&] { on_ranks("shm", 2, many, {.settings = {{"summary", "on"}}}); });
  EXPECT_THAT(errors, ContainsRegex("barrier +260000 "));
  EXPECT_THAT(errors, HasSubstr("first 250000 events"));
}

TEST(Trace, AFailedJobKeepsItsErrorAndLeavesWhatWasRecorded) {
  const TempDir folder;
  const auto path = folder.path() / "trace.json";
  const auto body = [](int rank) {
    barrier();
    if (rank == 1) barrier();
  };
  // The parent ends the survivors, which must not cut their writing short.
  const auto previous = std::signal(SIGTERM, SIG_IGN);
  EXPECT_THAT(failure_of("shm", 2, body, {.settings = {{"trace", path}}}),
              HasSubstr("rank 0 left"));
  std::signal(SIGTERM, previous);
  EXPECT_FALSE(events_named(path.string() + ".rank1", "barrier").empty());
  EXPECT_FALSE(std::filesystem::exists(path));
}

TEST(Trace, AFileThatCannotBeWrittenIsRefusedAtTheStart) {
  const TempDir folder;
  save_on_master(folder.path() / "no", "a file");
  const Options options{.nproc_per_node = 2,
                        .settings = {{"trace", folder.path() / "no/trace.json"}}};
  EXPECT_THAT(error_of([&] { spawn("shm", [](int /*rank*/) { std::abort(); }, options); }),
              ContainsRegex("trace.*no/trace.json.*Not a directory"));
}

TEST(Trace, HorovodsTimelineShowsBucketsOfItsThreshold) {
  SKIP_UNLESS(has_backend("horovod"), "the horovod backend");
  const TempDir folder;
  const auto path = folder.path() / "timeline.json";
  ::setenv("HOROVOD_TIMELINE", path.c_str(), 1);
  ::setenv("HOROVOD_FUSION_THRESHOLD", "8192", 1);
  const auto step = [](int /*rank*/) {
    GradientSync sync({{"a", 1024}, {"b", 1024}, {"c", 1024}});
    for (const std::size_t index : {2, 1, 0}) sync.ready(index);
    sync.finish();
  };
  on_ranks("shm", 2, step);
  EXPECT_FALSE(std::filesystem::exists(path));
  on_ranks("horovod", 2, step);
  ::unsetenv("HOROVOD_TIMELINE");
  ::unsetenv("HOROVOD_FUSION_THRESHOLD");
  EXPECT_EQ(events_named(path, "bucket 0: b to c").size(), 4U);
  EXPECT_EQ(events_named(path, "bucket 1: a").size(), 4U);
}

TEST(TraceFile, GoesThroughALinkIntoANewFolder) {
  const TempDir folder;
  const std::filesystem::path link = folder.path() / "trace.json";
  std::filesystem::create_symlink("runs/7/trace.json", link);
  on_ranks("shm", 2, [](int /*rank*/) { barrier(); }, {.settings = {{"trace", link}}});
  EXPECT_TRUE(std::filesystem::is_symlink(link));
  EXPECT_THAT(read_file(folder.path() / "runs/7/trace.json"), HasSubstr("barrier"));
}

TEST(TraceFile, ThatDoesNotFitFailsTheScopeAndKeepsTheOldOne) {
  const TempDir folder;
  const std::filesystem::path path = folder.path() / "trace.json";
  std::ofstream(path) << "old";
  const auto failure_with = [](const std::filesystem::path& trace) {
    const auto body = [](int /*rank*/) {
      set_limit(RLIMIT_FSIZE, 16 << 10);
      for (int call = 0; call < 500; ++call) barrier();
    };
    return failure_of("shm", 2, body, {.settings = {{"trace", trace}}});
  };
  EXPECT_THAT(failure_with(path), AllOf(HasSubstr("the trace is lost"), HasSubstr("ulimit -f")));
  EXPECT_EQ(read_file(path), "old");
  EXPECT_THAT(failure_with("/dev/full"), HasSubstr("No space left"));
}

}  // namespace
}  // namespace cohort::test
