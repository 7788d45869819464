// Frames over a pair of sockets, and the records that they carry.
#include "os/frames.hpp"

#include <gmock/gmock.h>

#include "os/records.hpp"
#include "os/socket.hpp"

namespace cohort::detail {
namespace {

using namespace std::chrono_literals;
using namespace std::string_literals;

class Frames : public ::testing::Test {
 protected:
  void put(std::string_view bytes) const {
    ASSERT_TRUE(send_all(sockets.first.get(), bytes, deadline_in(30s)));
  }
  [[nodiscard]] int receiver() const { return sockets.second.get(); }

  std::pair<Fd, Fd> sockets = socket_pair();
};

TEST_F(Frames, ArriveWholeWhereverTheStreamIsCut) {
  const std::string stream = "\3\0\0\0one"s + "\0\0\0\0"s + "\5\0\0\0three"s;
  for (std::size_t cut = 1; cut < stream.size(); ++cut) {
    FrameReader reader(5);
    std::vector<std::string> bodies;
    for (const std::string& part : {stream.substr(0, cut), stream.substr(cut)}) {
      put(part);
      ASSERT_EQ(reader.read_from(receiver()), FrameReader::Read::some);
      while (const auto body = reader.next()) bodies.push_back(*body);
    }
    EXPECT_THAT(bodies, ::testing::ElementsAre("one", "", "three")) << cut;
    EXPECT_EQ(reader.read_from(receiver()), FrameReader::Read::nothing_yet);
  }
}

TEST_F(Frames, OneThatIsTooLongIsNotWaitedFor) {
  put(make_frame("sixsix").substr(0, 4));
  FrameReader reader(5);
  EXPECT_EQ(reader.await(receiver(), deadline_in(forever)), std::nullopt);
  EXPECT_TRUE(reader.is_over_limit());
}

TEST_F(Frames, ABlockingReceiveLeavesTheNextFrameInTheSocket) {
  put(make_frame("first") + make_frame("second") + make_frame("cut off").substr(0, 6));
  sockets.first.reset();
  EXPECT_EQ(receive_frame(receiver(), 10, deadline_in(30s)), "first");
  EXPECT_EQ(receive_frame(receiver(), 10, deadline_in(30s)), "second");
  EXPECT_EQ(receive_frame(receiver(), 10, deadline_in(forever)), std::nullopt);
}

TEST_F(Frames, AWriterKeepsWhatAFullSocketRefuses) {
  const std::vector<std::string> sent{std::string(8 << 20, 'x'), "after"};
  FrameWriter writer;
  for (const std::string& body : sent) writer.push(std::make_shared<std::string>(make_frame(body)));
  writer.write_to(sockets.first.get());
  EXPECT_FALSE(writer.empty());
  FrameReader reader(8 << 20);
  std::vector<std::string> received;
  while (reader.read_from(receiver()) == FrameReader::Read::some) {
    writer.write_to(sockets.first.get());
    while (const auto body = reader.next()) received.push_back(*body);
  }
  EXPECT_TRUE(received == sent);
}

struct Leaf {
  std::uint8_t number = 0;
  auto fields() { return std::tie(number); }
};
struct Branch {
  static constexpr char tag = 'B';
  Leaf first;
  std::vector<Leaf> rest;
  auto fields() { return std::tie(first, rest); }
};
using Tree = std::variant<Branch, Leaf>;

TEST(Records, AreTheirFieldsInOrderAfterATagOrIndex) {
  const std::string bytes = "B\7\2\0\0\0\0\0\0\0\5\6"s;
  EXPECT_EQ(encode_record(Tree(Branch{{7}, {{5}, {6}}})), bytes);
  EXPECT_EQ(encode_record(Tree(Leaf{7})), "\1\7");
  EXPECT_EQ(std::get<Branch>(decode_record<Tree>(bytes).value()).rest.at(1).number, 6);
}

TEST(Records, DecodeOnlyFromExactlyTheirBytes) {
  for (const std::string& bytes : {""s, "\1"s, "\1\7\7"s, "\2\7"s, "B\7\0\0\0\0\0\0\0\x7f"s}) {
    EXPECT_FALSE(decode_record<Tree>(bytes).has_value()) << ::testing::PrintToString(bytes);
  }
}

}  // namespace
}  // namespace cohort::detail
