// Large messages and blocks that the receiver copies straight from the sender's buffer.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <numeric>

#include "backends/shm/channel.hpp"
#include "support/ranks.hpp"

namespace cohort::test {
namespace {

// Both ends of a channel in one thread, with a message of which one piece has arrived. So the
// receiver knows how fast it copies, and wants a loan.
class ShmLoans : public testing::Test {
 protected:
  void SetUp() override {
    std::iota(message_.begin(), message_.end(), 0);
    ASSERT_NE(send_piece(nullptr), 0);
    ASSERT_NE(receive_piece(), 0);
  }

  std::size_t send_piece(const shm::Lender* lender) {
    const shm::ConstBytes whole = shm::bytes_of(ConstBuffer(message_));
    const std::size_t piece = sender_.send_piece(whole.part(sent_, whole.size), whole.size, lender);
    sent_ += piece;
    return piece;
  }
  std::size_t receive_piece() {
    const shm::Bytes whole = shm::bytes_of(Buffer(copy_));
    const std::size_t piece = receiver_.receive_piece(whole.part(received_, whole.size));
    received_ += piece;
    return piece;
  }
  void expect_rest_arrives(const shm::Lender& lender) {
    for (int turn = 0; turn < 100; ++turn) {
      if (sent_ != bytes) send_piece(&lender);
      if (received_ != bytes) receive_piece();
    }
    EXPECT_EQ(sent_, bytes);
    EXPECT_TRUE(copy_ == message_);
  }

  static constexpr std::size_t bytes = 2'000'000;

 private:
  struct alignas(shm::line_pair_bytes) Line {
    std::array<std::byte, shm::line_pair_bytes> bytes;
  };
  std::vector<Line> memory_{shm::Channel::bytes_for(2) / sizeof(Line)};
  shm::EventCount event_{};
  shm::Channel sender_{memory_.front().bytes.data(), 2, 0, event_};
  shm::Channel receiver_{memory_.front().bytes.data(), 2, 1, event_};
  std::vector<int> message_ = std::vector<int>(bytes / sizeof(int));
  std::vector<int> copy_ = std::vector<int>(bytes / sizeof(int));
  std::size_t sent_ = 0;
  std::size_t received_ = 0;
};

TEST_F(ShmLoans, TheSenderWaitsUntilTheReceiverHasCopiedAll) {
  const shm::Lender lender;
  EXPECT_EQ(send_piece(&lender), 0);
  EXPECT_EQ(send_piece(&lender), 0);
  EXPECT_EQ(receive_piece(), 0);
  const std::size_t piece = receive_piece();
  EXPECT_GT(piece, bytes / 2);
  EXPECT_EQ(send_piece(nullptr), piece);
  expect_rest_arrives(lender);
}

TEST_F(ShmLoans, AWithdrawnOneIsRefusedAndNoneFollows) {
  shm::Lender lender;
  EXPECT_EQ(send_piece(&lender), 0);
  lender.withdraw();
  EXPECT_EQ(receive_piece(), 0);
  EXPECT_EQ(receive_piece(), 0);
  const shm::Lender another;
  EXPECT_NE(send_piece(&another), 0);
  EXPECT_NE(send_piece(&another), 0);
  expect_rest_arrives(another);
}

TEST(ShmLoanChoice, PausesEverLongerWhileLoansAreSlow) {
  constexpr std::size_t mib = 1 << 20;
  shm::LoanChoice choice;
  const auto length_of_pause = [&] {
    int copies = 0;
    for (; !choice.wants_loans(); ++copies) choice.add_shared_copy(mib, 1);
    return copies;
  };
  EXPECT_EQ(length_of_pause(), 1);
  for (const int pause : {0, 16, 32, 64, 128, 256, 512, 1024, 1024}) {
    choice.add_loan(choice.is_slow(mib, 3));
    EXPECT_EQ(length_of_pause(), pause);
  }
  for (int loan = 0; loan < 4; ++loan) choice.add_loan(choice.is_slow(mib, 1.5F));
  choice.add_loan(choice.is_slow(mib, 3));
  EXPECT_TRUE(choice.wants_loans());
}

// As a container's filter of system calls does.
void forbid_reading_other_processes() {
  std::array<sock_filter, 4> filter{{
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  }};
  const sock_fprog program{filter.size(), filter.data()};
  ASSERT_EQ(::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
  ASSERT_EQ(::prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), 0);
}

TEST(ShmMessages, LargeOnesGoRoundARingInWhichOneRankMayNotReadOthers) {
  on_ranks("shm", 3, [](int rank) {
    if (rank == 1) forbid_reading_other_processes();
    for (const std::size_t count : {170'000, 170'001, 400'000, 2'300'000, 400'003}) {
      std::vector<int> ours(count);
      std::vector<int> theirs(count);
      std::iota(ours.begin(), ours.end(), rank);
      send_recv(ours, (rank + 1) % 3, theirs, (rank + 2) % 3);
      // The next rank would see this if the call had returned before its loan ended.
      std::iota(ours.begin(), ours.end(), (rank + 2) % 3);
      ASSERT_TRUE(theirs == ours) << count << " elements";
    }
  });
}

// The third call is the first that may lend. In the fourth, rank 0's input is shared memory.
void expect_large_blocks_arrive(int rank, int ranks) {
  constexpr std::size_t block = 100'001;
  const auto value = [](int call, std::size_t source, std::size_t i) {
    return static_cast<int>((call * 7) + (source * 1'000'000) + i);
  };
  Allocation<int> shared = allocate<int>(block * ranks);
  std::vector<int> plain(shared.size());
  std::vector<int> out(shared.size());
  for (int call = 0; call < 10; ++call) {
    const std::span<int> in =
        rank == 0 && call == 3 ? std::span(shared.data(), shared.size()) : plain;
    std::iota(in.begin(), in.end(), value(call, rank, 0));
    const bool gathers = call % 2 == 1;
    gathers ? all_gather(in.first(block), out) : all_to_all(in, out);
    std::ranges::fill(in, -1);
    std::size_t wrong = 0;
    for (std::size_t i = 0; i < out.size(); ++i)
      wrong += out[i] != value(call, i / block, (gathers ? 0 : rank * block) + (i % block));
    EXPECT_EQ(wrong, 0) << "call " << call;
  }
}

TEST(ShmCollectives, LargeBlocksArriveWhetherOrNotARankMayReadOthers) {
  for (const int ranks : {2, 3, 9}) {
    for (const bool is_forbidden : {false, true}) {
      on_ranks("shm", ranks, [&](int rank) {
        if (is_forbidden && rank == 1) forbid_reading_other_processes();
        expect_large_blocks_arrive(rank, ranks);
      });
    }
  }
}

}  // namespace
}  // namespace cohort::test
