#include "os/forced_exit.hpp"

#include <unistd.h>

#include <csignal>

namespace cohort::detail {

std::atomic<void (*)(const char* cause)> forced_exit_handler = nullptr;

void force_exit(const std::string& cause, ExitBy way) {
  if (const auto handler = forced_exit_handler.load()) handler(cause.c_str());
  if (way == ExitBy::sigkill) ::kill(::getpid(), SIGKILL);
  ::_exit(1);
}

}  // namespace cohort::detail
