// Typed access to a launcher's variables.
#pragma once

#include <optional>
#include <string>

#include "os/environment.hpp"
#include "os/text.hpp"

namespace cohort::detail {

/// A view of an environment, which must outlive it. The name "" is never set.
class Variables {
 public:
  explicit Variables(const Environment& environment) : environment_(environment) {}

  [[nodiscard]] std::optional<std::string> get(const std::string& name) const {
    return name.empty() ? std::nullopt : lookup(environment_, name);
  }
  [[nodiscard]] bool has(const std::string& name) const { return get(name).has_value(); }
  [[nodiscard]] std::string text(const std::string& name) const { return get(name).value_or(""); }

  /// Nothing if the variable is unset or not a number.
  [[nodiscard]] std::optional<std::int64_t> integer(const std::string& name) const {
    return parse_integer(text(name));
  }

  /// Nothing if the variable is unset. Throws an `Error` that names it if it is out of bounds.
  [[nodiscard]] std::optional<int> number(const std::string& name, int lowest, int highest) const {
    const auto value = get(name);
    if (!value) return std::nullopt;
    return parse_bounded(name, *value, lowest, highest);
  }

  /// For messages: NAME is "value"
  [[nodiscard]] std::string phrase(const std::string& name) const {
    return name + " is " + quote(text(name));
  }

 private:
  const Environment& environment_;
};

}  // namespace cohort::detail
