// TCP keepalive tells a peer that is unreachable from one that is only slow.
#include <sys/socket.h>

#include <thread>

#include "os/keepalive.hpp"
#include "os/socket.hpp"
#include "support/ranks.hpp"

namespace cohort::test {
namespace {

using namespace std::chrono_literals;

TEST(Keepalive, APeerThatDoesNotReadIsReachable) {
  const auto deadline = detail::deadline_in(30s);
  const detail::Fd listener = detail::listen_on({"127.0.0.1", 0});
  std::string reason;
  const detail::Fd writer = try_connect(detail::local_endpoint(listener.get()), deadline, reason);
  const detail::Fd reader = detail::accept_from(listener.get(), deadline);
  detail::Keepalive watched(writer.get(), 2s);
  const detail::Keepalive probing(reader.get(), 2s);

  const std::string bytes(1 << 16, 'x');
  for (const auto end = detail::deadline_in(5s); detail::Clock::now() < end;) {
    while (::send(writer.get(), bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL) > 0) {
    }
    ASSERT_EQ(errno, EAGAIN);
    watched.look();
    ASSERT_LT(watched.silence(), 2s);
    std::this_thread::sleep_for(100ms);
  }
}

}  // namespace
}  // namespace cohort::test
