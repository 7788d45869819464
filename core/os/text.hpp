// Small parsers, and the phrases that messages share.
#pragma once

#include <cstdint>
#include <exception>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cohort/types.hpp"

namespace cohort::detail {

/// Strips the blanks, line ends and quotes around a value, which scripts saved on Windows and files
/// of variables leave there.
std::string cleaned(std::string_view text);

/// These change only ASCII letters.
std::string lowercase(std::string_view text);
std::string uppercase(std::string_view text);

/// "on", "1", "true", "yes" and the like, or their opposites, in any case.
std::optional<bool> parse_switch(std::string_view text);

/// A decimal integer that fills the text.
std::optional<std::int64_t> parse_integer(std::string_view text);

/// An integer within bounds. Otherwise it throws an `Error` that names the variable or option and
/// its value.
int parse_bounded(std::string_view name, std::string_view text, int lowest, int highest);

/// The non-empty parts between separators.
std::vector<std::string> split(std::string_view text, char separator);

std::string join(const std::vector<std::string>& parts, std::string_view separator);

/// The text in double quotes, with control characters escaped and a very long one cut.
std::string quote(std::string_view text);

/// "rank 3", "rank 1 and rank 3", or "rank 1, rank 3, ... and 20 more".
std::string name_ranks(const std::vector<int>& ranks);

/// "1.5 s"
std::string name_duration(Seconds length);

/// "; did you mean X?" if one of the candidates is at most two edits away, or nothing.
std::string suggest(std::string_view typed, const std::vector<std::string>& candidates);

/// An exception's text, without the "cohort: " that an `Error` starts with.
std::string text_of(const std::exception_ptr& exception);

/// A hash that is the same in every process and release (FNV-1a).
std::uint64_t stable_hash(std::string_view bytes);

}  // namespace cohort::detail
