#include "spawn/process.hpp"

#include <unistd.h>

#include <cstdio>
#include <iostream>

#include "util/text.hpp"

namespace cohort::detail {
namespace {

std::vector<char*> pointers_to(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (std::string& text : strings) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
}

}  // namespace

ProcessImage::ProcessImage(std::vector<std::string> command, const Environment& environment)
    : command_(std::move(command)), arguments_(pointers_to(command_)) {
  for (const auto& [name, value] : environment) variables_.push_back(name + '=' + value);
  environment_ = pointers_to(variables_);
  if (!command_.empty()) complaint_ = "cohort: cannot run " + quote(command_[0]);
}

void ProcessImage::exec() const noexcept {
  ::execvpe(arguments_[0], arguments_.data(), environment_.data());
  std::perror(complaint_.c_str());
  ::_exit(127);
}

void flush_output() {
  std::cout.flush();
  std::clog.flush();
  std::fflush(nullptr);
}

}  // namespace cohort::detail
