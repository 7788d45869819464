// `cohort bench`: its arithmetic, its checks and its refusals. Nothing here depends on speed.
#include <nlohmann/json.hpp>

#include "os/text.hpp"
#include "support/command.hpp"
#include "support/ranks.hpp"

namespace cohort::test {
namespace {

Ended bench(const std::string& arguments, const Environment& environment = {}) {
  std::vector<std::string> command = detail::split(arguments, ' ');
  command.insert(command.begin(), {program("cohort"), "bench"});
  return run_command(command, environment);
}

TEST(Bench, ReportsEveryCollectiveAsJson) {
  const Ended ended = bench("shm -n 3 -b 4 -e 1000 -f 16 --iterations 10 --json");
  ASSERT_EQ(ended.status, 0) << ended.output;
  const auto report = nlohmann::json::parse(ended.output);
  EXPECT_EQ(report["ranks"], 3);
  std::map<std::string, std::vector<int>> sizes;
  const std::map<std::string, double> bus_factors{
      {"all_reduce", 4.0 / 3}, {"broadcast", 1}, {"reduce", 1}, {"send_recv", 1}};
  for (const auto& row : report["results"]) {
    const std::string operation = row["operation"];
    sizes[operation].push_back(row["bytes"]);
    EXPECT_EQ(row["wrong"], 0) << row;
    EXPECT_EQ(row["iterations"], 10);
    const std::array<double, 4> times{row["min_us"], row["p50_us"], row["p90_us"], row["p99_us"]};
    EXPECT_TRUE(times[0] > 0 && std::is_sorted(times.begin(), times.end())) << row;
    const double bandwidth = row["bytes"].get<double>() / row["time_us"].get<double>() / 1000;
    const double factor = bus_factors.contains(operation) ? bus_factors.at(operation) : 2.0 / 3;
    EXPECT_NEAR(row["algbw_gb_s"], bandwidth, 1e-9);
    EXPECT_NEAR(row["busbw_gb_s"], bandwidth * factor, 1e-9);
  }
  EXPECT_EQ(sizes.size(), 15U);
  EXPECT_EQ(sizes["barrier"], std::vector{0});
  EXPECT_EQ(sizes["all_reduce"], (std::vector{4, 64, 1000}));
  EXPECT_EQ(sizes["all_gather"], (std::vector{60, 996}));
}

TEST(Bench, ExpectsTheRightResultOfEachOperator) {
  for (const std::string choice :
       {"float16 --op avg", "float64 --op product", "int8 --op avg", "uint16 --op min",
        "int32 --op max", "int64 --op bit_and", "uint8 --op bit_or", "uint32 --op bit_xor"}) {
    const Ended ended =
        bench("shm -n 3 -b 4K -e 4K --iterations 1 --root 2 --memory allocate --type " + choice);
    EXPECT_EQ(ended.status, 0) << ended.output;
    EXPECT_THAT(ended.output, HasSubstr("# wrong elements: 0"));
  }
}

TEST(Bench, CountsWrongElementsAndFails) {
  const Ended ended = bench("last_element -n 2 -b 1K -e 1K --operations all_reduce --iterations 1",
                            {{"COHORT_PLUGIN_PATH", test_plugins()}});
  EXPECT_EQ(ended.status, 1);
  EXPECT_THAT(ended.output, ContainsRegex("# wrong elements: [12]\n"));
}

TEST(Bench, PrintsOnceUnderALauncher) {
  const Ended ended = run_command({program("cohort"), "run", "-n", "2", "--", program("cohort"),
                                   "bench", "shm", "--operations", "barrier"});
  EXPECT_EQ(ended.status, 0) << ended.output;
  EXPECT_EQ(occurrences(ended.output, "backend shm, ranks 2"), 1) << ended.output;
}

TEST(Bench, NamesABadOption) {
  for (const std::string bad :
       {"--operations send", "--min-bytes 0", "--max-bytes 65G", "--max-bytes 1.5M",
        "--min-bytes 1G", "--max-bytes 2 -b 1", "--factor 1", "--type bool", "--op bit_or",
        "--memory gpu", "--iterations 0", "--warmup -1", "--root 2"}) {
    const Ended ended = bench("shm -n 2 " + bad);
    EXPECT_EQ(ended.status, 1) << bad;
    EXPECT_THAT(ended.output, HasSubstr(bad.substr(0, bad.find(' '))));
  }
}

}  // namespace
}  // namespace cohort::test
