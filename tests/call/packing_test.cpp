// Which buffers share a call.
#include "call/packing.hpp"

#include "group/access.hpp"
#include "support/ranks.hpp"

namespace cohort::test {
namespace {

using detail::PackCopies;
using testing::Each;
using testing::ElementsAre;

constexpr detail::PackLimits limits;

TEST(Packing, FillsOnePackForEachKindUntilItWouldOverflow) {
  detail::Packer<char> packer(10, 4);
  const std::vector packs{packer.add('a', 4),  packer.add('b', 6), packer.add('a', 1),
                          packer.add_alone(),  packer.add('b', 4), packer.add('a', 9),
                          packer.add('b', 11), packer.add('b', 1)};
  EXPECT_THAT(packs, ElementsAre(0, 1, 2, 3, 1, 2, 4, 5));
}

TEST(Packing, CopiesSmallBuffersAndPassesLargeOnesAsTheyAre) {
  std::vector<std::uint8_t> first(3, 1), large(limits.capacity, 2), last(5, 3);
  detail::Scratch scratch;
  std::vector<std::size_t> sizes;
  detail::for_each_pack(std::vector<Buffer>{first, large, last}, limits, scratch, PackCopies::both,
                        [&](const Buffer& pack) {
                          sizes.push_back(pack.size_bytes());
                          EXPECT_EQ(pack.data() == large.data(), pack.count() == large.size());
                          auto* bytes = static_cast<std::uint8_t*>(pack.data());
                          for (std::uint8_t& byte : std::span(bytes, pack.count())) byte *= 10;
                        });
  EXPECT_THAT(sizes, ElementsAre(8, large.size()));
  EXPECT_THAT(first, Each(10));
  EXPECT_THAT(large, Each(20));
  EXPECT_THAT(last, Each(30));
}

TEST(Packing, KeepsEveryCopiedPackWithinItsCapacity) {
  constexpr std::size_t size = 1000;
  constexpr std::size_t per_pack = limits.capacity / size;
  std::vector<std::uint8_t> memory(size * (per_pack + 1));
  std::vector<Buffer> buffers;
  for (std::size_t i = 0; i <= per_pack; ++i) buffers.emplace_back(&memory[i * size], size);
  detail::Scratch scratch;
  std::vector<std::size_t> sizes;
  detail::for_each_pack(buffers, limits, scratch, PackCopies::in,
                        [&](const Buffer& pack) { sizes.push_back(pack.size_bytes()); });
  EXPECT_THAT(sizes, ElementsAre(per_pack * size, size));
}

// Wrong limits would cost only speed, which no other test notices.
TEST(Packing, HasLargerLimitsOnGlooAlone) {
  for (const std::string& backend : transports()) {
    for (const int ranks : {2, 5}) {
      on_ranks(backend, ranks, [&](int) {
        const auto found = detail::Access::group(world()).capabilities().pack_limits();
        const bool is_slow = backend.ends_with("gloo");
        EXPECT_EQ(found.largest_member + 1, is_slow ? 1U << 20U : 64U << 10U) << backend;
        EXPECT_EQ(found.capacity, is_slow ? 2U << 20U : 512U << 10U) << backend;
      });
    }
  }
}

}  // namespace
}  // namespace cohort::test
