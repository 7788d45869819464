// The NCCL library that this process has loaded, which may be older or newer than the headers.
#pragma once

#include <nccl.h>

#include <stdexcept>
#include <string>

namespace cohort::nccl {

/// The loaded library's version, as `NCCL_VERSION` encodes it.
inline int loaded_version() noexcept {
  int code = 0;
  static_cast<void>(ncclGetVersion(&code));
  return code;
}

/// The name of a version, as in "NCCL 2.28.9".
inline std::string name_of_version(int code) {
  const int scale = code < NCCL_VERSION(2, 9, 0) ? 1000 : 10000;
  return "NCCL " + std::to_string(code / scale) + '.' + std::to_string(code % scale / 100) + '.' +
         std::to_string(code % 100);
}

[[noreturn]] inline void throw_failure(ncclResult_t result, const char* call) {
  std::string text = std::string(call) + " failed: " + ncclGetErrorString(result);
  if (const char* detail = ncclGetLastError(nullptr); detail != nullptr && *detail != '\0') {
    text += std::string(" (NCCL's last warning: ") + detail + ')';
  }
  throw std::runtime_error(text);
}

/// Throws `std::runtime_error`, naming `call`, unless `result` is ncclSuccess or ncclInProgress.
inline void check(ncclResult_t result, const char* call) {
  if (result != ncclSuccess && result != ncclInProgress) throw_failure(result, call);
}

}  // namespace cohort::nccl
