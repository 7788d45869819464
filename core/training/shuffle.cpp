#include "training/shuffle.hpp"

#include <bit>
#include <limits>
#include <numeric>

namespace cohort::detail {
namespace {

// With more than one position in this many, making the whole order is faster than following them.
constexpr std::size_t fewest_samples_per_followed = 64;

// Follows a few positions among many through a series of swaps.
//
// The range is cut into cells, each with a bit that says whether a followed position is in it. Most
// swaps end at those bits. The positions in the 64 cells of one word form a linked list.
class Followed {
 public:
  Followed(std::vector<std::size_t>& positions, std::size_t count)
      : positions_(positions),
        cell_shift_(std::bit_width(count / positions.size() / 128)),
        occupied_(word_of(count) + 1),
        first_(occupied_.size(), none),
        next_(positions.size()) {
    for (std::size_t item = 0; item < positions.size(); ++item) link(item);
  }

  void swap(std::size_t one, std::size_t other) {
    if (!may_hold(one) && !may_hold(other)) return;
    unlink_all_at(one);
    unlink_all_at(other);
    for (const std::size_t item : unlinked_) {
      positions_[item] = positions_[item] == one ? other : one;
      link(item);
    }
    unlinked_.clear();
  }

 private:
  static constexpr std::size_t none = std::numeric_limits<std::size_t>::max();

  [[nodiscard]] std::size_t word_of(std::size_t position) const {
    return (position >> cell_shift_) / 64;
  }
  [[nodiscard]] std::uint64_t bit_of(std::size_t position) const {
    return std::uint64_t{1} << ((position >> cell_shift_) % 64);
  }
  [[nodiscard]] bool may_hold(std::size_t position) const {
    return (occupied_[word_of(position)] & bit_of(position)) != 0;
  }

  void link(std::size_t item) {
    const std::size_t word = word_of(positions_[item]);
    occupied_[word] |= bit_of(positions_[item]);
    next_[item] = first_[word];
    first_[word] = item;
  }

  // Padding can put two items at one position.
  void unlink_all_at(std::size_t position) {
    if (!may_hold(position)) return;
    const std::size_t word = word_of(position);
    occupied_[word] = 0;
    for (std::size_t* item = &first_[word]; *item != none;) {
      if (positions_[*item] == position) {
        unlinked_.push_back(*item);
        *item = next_[*item];
      } else {
        occupied_[word] |= bit_of(positions_[*item]);
        item = &next_[*item];
      }
    }
  }

  std::vector<std::size_t>& positions_;
  std::size_t cell_shift_;
  std::vector<std::uint64_t> occupied_;
  std::vector<std::size_t> first_;  // For each word.
  std::vector<std::size_t> next_;   // For each item, which is an index into `positions_`.
  std::vector<std::size_t> unlinked_;
};

// Undoing the shuffle's swaps, last first, takes each position back to where its sample began. That
// is the sample's number.
void follow_back(std::vector<std::size_t>& positions, std::size_t count,
                 const EpochRandom& random) {
  // A biased number is passed over, which shifts all later ones. That is very rare.
  std::vector<std::uint64_t> passed_over;
  std::uint64_t drawn = 0;
  for (std::size_t left = count; left > 1; --left, ++drawn) {
    while (EpochRandom::is_biased(random.at(drawn), left)) passed_over.push_back(drawn++);
  }

  Followed followed(positions, count);
  for (std::size_t left = 2; left <= count; ++left) {
    for (--drawn; !passed_over.empty() && passed_over.back() == drawn; --drawn)
      passed_over.pop_back();
    followed.swap(left - 1, random.at(drawn) % left);
  }
}

}  // namespace

void look_up_shuffled(std::vector<std::size_t>& positions, std::size_t count,
                      const EpochRandom& random) {
  const auto look_up_in = [&](auto order) {
    std::iota(order.begin(), order.end(), typename decltype(order)::value_type{0});
    shuffle_order(order, random);
    for (std::size_t& position : positions) position = order[position];
  };
  if (positions.empty()) return;
  if (count / positions.size() >= fewest_samples_per_followed) {
    follow_back(positions, count, random);
  } else if (count <= std::numeric_limits<std::uint32_t>::max()) {
    look_up_in(std::vector<std::uint32_t>(count));
  } else {
    look_up_in(std::vector<std::size_t>(count));
  }
}

}  // namespace cohort::detail
