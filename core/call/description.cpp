#include "call/description.hpp"

#include <cxxabi.h>
#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <memory>

#include "os/text.hpp"

namespace cohort::detail {
namespace {

template <class Number>
std::string name_numbers(std::span<const Number> numbers) {
  constexpr std::size_t most = 32;
  std::vector<std::string> shown;
  for (const Number number : numbers.first(std::min(numbers.size(), most))) {
    shown.push_back(std::to_string(number));
  }
  return '[' + join(shown, ", ") + (numbers.size() > most ? ", ...]" : "]");
}

std::string name_type(std::string_view mangled) {
  const std::unique_ptr<char, decltype(&std::free)> name(
      abi::__cxa_demangle(std::string(mangled).c_str(), nullptr, nullptr, nullptr), &std::free);
  return name != nullptr ? name.get() : "a type that was compiled without RTTI";
}

}  // namespace

std::string name_function(Operation operation, Purpose purpose) {
  if (purpose == Purpose::new_group) return "new_group";
  if (purpose == Purpose::split) return "split";
  if (purpose == Purpose::allocate) return "allocate";
  if (purpose == Purpose::results) return "run";
  const char* suffix = purpose == Purpose::list    ? "_list"
                       : purpose == Purpose::value ? "_value"
                                                   : "";
  return std::string(name_of(operation)) + suffix;
}

std::string describe_arguments(const cohort_signature& signature) {
  const auto operation = static_cast<Operation>(signature.operation);
  const auto purpose = static_cast<Purpose>(signature.flags & purpose_mask);
  std::vector<std::string> notes;
  if (traits_of(operation).reduces) notes.emplace_back(name_of(static_cast<Op>(signature.op)));
  if (signature.root >= 0) notes.push_back(fmt::format("root {}", signature.root));
  if ((signature.flags & captured_flag) != 0) notes.emplace_back("captured into a graph");
  // For the other purposes, the buffers are cohort's own and mean nothing to the user.
  const bool has_users_buffers = purpose == Purpose::plain || purpose == Purpose::list;
  if (!has_users_buffers || operation == Operation::barrier) return join(notes, ", ");

  std::string text(name_of(static_cast<DataType>(signature.type)));
  if ((signature.flags & on_device_flag) != 0)
    text += (signature.flags & own_accelerator_flag) != 0 ? " on a device" : " on a GPU";
  if (operation != Operation::all_to_all_v) text = fmt::format("{} {}", signature.count, text);
  return notes.empty() ? text : fmt::format("{} ({})", text, join(notes, ", "));
}

std::string describe_digested(const Request& request) {
  std::vector<std::string> details;
  if (request.purpose == Purpose::new_group)
    details.push_back("ranks " + name_numbers(request.ranks));
  if (request.purpose == Purpose::value) {
    details.push_back(name_type(request.value_type));
  } else if (!request.value_type.empty()) {
    details.emplace_back(request.value_type);
  }
  if (request.purpose == Purpose::list) {
    std::vector<std::size_t> counts;
    for (const Buffer& buffer : request.list) counts.push_back(buffer.count());
    details.push_back("in buffers of " + name_numbers<std::size_t>(counts));
  }
  if (request.operation != Operation::all_to_all_v) {
    for (const Counts counts : {request.in_counts, request.out_counts}) {
      if (!counts.empty()) details.push_back("counts " + name_numbers(counts));
    }
  }
  if (const auto [op, before, after] = request.reduction; before != 1 || after != 1) {
    details.push_back(fmt::format("prescale {}, postscale {}", before, after));
  }
  if (request.batch_size != 1)
    details.push_back(fmt::format("in a batch of {} collectives", request.batch_size));
  return join(details, ", ");
}

std::string name_tag(int tag) { return fmt::format("the tag {}", tag); }

std::string name_counts(Counts counts) { return name_numbers(counts); }

std::string name_call_site(const char* file, int line) {
  const std::string_view path = file != nullptr ? file : "?";
  if (line == 0) return std::string(path);
  return fmt::format("{}:{}", path.substr(path.rfind('/') + 1), line);
}

std::string name_call_site(const CallOptions& options) {
  return name_call_site(options.file, options.line);
}

Error refusal(const Request& request, std::string_view problem) {
  return Error(fmt::format("{} at {}: {}", name_function(request.operation, request.purpose),
                           name_call_site(request.options), problem));
}

}  // namespace cohort::detail
