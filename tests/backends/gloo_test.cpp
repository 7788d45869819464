// What the gloo backend costs as a job starts.
#include <linux/tcp.h>
#include <netinet/in.h>

#include <filesystem>

#include "support/ranks.hpp"

namespace cohort::test {
namespace {

std::uint64_t bytes_received_over_tcp() {
  std::uint64_t bytes = 0;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    tcp_info info{};
    socklen_t size = sizeof info;
    const int fd = std::stoi(entry.path().filename());
    if (::getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &size) == 0) {
      bytes += info.tcpi_bytes_received;
    }
  }
  return bytes;
}

// An address takes 136 bytes, so all 15 of each peer's would take 2040.
TEST(StartUp, ARankOnGlooFetchesOneAddressOfEachPeer) {
  SKIP_UNLESS(has_backend("gloo"), "Gloo");
  on_ranks("gloo", 16, [](int rank) {
    if (rank == 0) return;
    EXPECT_THAT(bytes_received_over_tcp() / 15, AllOf(testing::Gt(136), testing::Lt(700)));
  });
}

}  // namespace
}  // namespace cohort::test
