// One part of an `Elastic`'s state, as libcohort sees it. It is not for applications.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "cohort/codec.hpp"

namespace cohort {

class Elastic;

namespace detail {

/// Programs are compiled with this table of virtual functions, so it never changes.
class COHORT_API Tracked {
 public:
  virtual ~Tracked() = default;

  /// What must be the same on all ranks, in words.
  [[nodiscard]] virtual std::string describe() const = 0;

  /// The memory that is copied as it is. Its types and counts follow from `describe`.
  [[nodiscard]] virtual std::vector<Buffer> buffers() { return {}; }
  /// The rest.
  [[nodiscard]] virtual std::string save() { return {}; }
  virtual void load(std::string_view /*bytes*/) {}

  // For state that a step changes before its commit.

  /// The state is committed as it is now.
  virtual void keep() {}
  /// Undoes what has changed since `keep`.
  virtual void roll_back() {}
};

template <class T>
class TrackedValue final : public Tracked {
 public:
  explicit TrackedValue(T& value) : value_(value) {}

  [[nodiscard]] std::string describe() const override {
    return std::string("a value of the type ") + type_name<T>();
  }
  [[nodiscard]] std::string save() override { return encode(value_); }
  void load(std::string_view bytes) override { value_ = decode<T>(bytes); }

 private:
  T& value_;
};

/// Throws as `Elastic::track` does.
COHORT_API void track(Elastic& elastic, const std::string& name, std::unique_ptr<Tracked> part);

}  // namespace detail
}  // namespace cohort
