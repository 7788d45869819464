// Whom the opencl backend admits while its ranks connect. The ranks are threads on loopback, with a
// store of the test's own.
#include "backends/opencl/connections.hpp"

#include <arpa/inet.h>
#include <sys/socket.h>

#include <atomic>
#include <cstring>
#include <future>
#include <sstream>

#include "support/command.hpp"
#include "support/ranks.hpp"

namespace cohort::test {
namespace {

class OpenclConnections : public testing::Test {
 protected:
  std::future<opencl::Connections> start_rank(int rank) {
    cohort_host host{};
    host.rank = rank;
    host.world_size = 2;
    host.address = "127.0.0.1";
    host.context = this;
    host.check_job = [](void* test, cohort_text* error) -> int {
      std::strcpy(error->text, "the job has failed");
      return self(test).has_failed || self(test).deadline_ < std::chrono::steady_clock::now()
                 ? COHORT_PLUGIN_FAILED
                 : COHORT_PLUGIN_OK;
    };
    host.store_set = [](void* test, const char*, const void* value, std::size_t size,
                        cohort_text*) -> int {
      self(test).published_.set_value({static_cast<const char*>(value), size});
      return COHORT_PLUGIN_OK;
    };
    host.store_get = [](void* test, const char*, void* value, std::size_t capacity,
                        std::size_t* size, cohort_text*) -> int {
      *size = self(test).listener_.get().copy(static_cast<char*>(value), capacity);
      return COHORT_PLUGIN_OK;
    };
    return std::async(std::launch::async, [host] { return opencl::connect_ranks(Host(host)); });
  }

  /// A connection to rank 0, which must still be listening.
  opencl::Descriptor call_rank_zero() {
    std::string name;
    std::uint16_t port = 0;
    std::istringstream(listener_.get()) >> name >> port;
    sockaddr_in address{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {}};
    opencl::Descriptor socket(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket");
    EXPECT_EQ(::connect(socket.get(), reinterpret_cast<sockaddr*>(&address), sizeof address), 0);
    return socket;
  }

  std::atomic<bool> has_failed = false;

 private:
  static OpenclConnections& self(void* test) { return *static_cast<OpenclConnections*>(test); }

  std::chrono::steady_clock::time_point deadline_ =
      std::chrono::steady_clock::now() + std::chrono::seconds(30);
  // Only rank 0 listens, so the store has one key.
  std::promise<std::string> published_;
  std::shared_future<std::string> listener_ = published_.get_future();
};

TEST_F(OpenclConnections, AdmitOnlyTheJobsRanksAndAreNotHeldUpByOthers) {
  auto first = start_rank(0);
  std::vector<opencl::Descriptor> silent(100);
  for (opencl::Descriptor& socket : silent) socket = call_rank_zero();
  // It claims to be rank 1, with a wrong secret.
  const opencl::Descriptor stranger = call_rank_zero();
  const std::array<std::uint32_t, 6> greeting{1, 2, 3, 4, 1, 0};
  ASSERT_EQ(::send(stranger.get(), greeting.data(), sizeof greeting, 0), sizeof greeting);
  char byte = 0;
  EXPECT_EQ(::recv(stranger.get(), &byte, 1, 0), 0);

  const opencl::Connections of_second = start_rank(1).get();
  const opencl::Connections of_first = first.get();
  for (const char traffic : {0, 1}) {
    ASSERT_EQ(::send(of_first[1][traffic].get(), &traffic, 1, MSG_NOSIGNAL), 1);
    EXPECT_TRUE(comes_true([&] { return ::recv(of_second[0][traffic].get(), &byte, 1, 0) == 1; }));
    EXPECT_EQ(byte, traffic);
  }
}

TEST_F(OpenclConnections, StopWaitingForARankOnceTheJobHasFailed) {
  auto first = start_rank(0);
  call_rank_zero();
  has_failed = true;
  ASSERT_EQ(first.wait_for(std::chrono::seconds(20)), std::future_status::ready);
  EXPECT_EQ(error_of<std::runtime_error>([&] { return first.get(); }), "the job has failed");
}

}  // namespace
}  // namespace cohort::test
