#include "os/input_file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cohort/error.hpp"
#include "os/system.hpp"

namespace cohort::detail {

InputFile::InputFile(const std::filesystem::path& path)
    : fd_(::open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC)) {
  struct stat status{};
  if (!fd_ || ::fstat(fd_.get(), &status) != 0) throw_errno("cannot be opened");
  if (!S_ISREG(status.st_mode)) throw Error("is not a regular file");
  size_ = status.st_size;
}

void InputFile::read(std::uint64_t position, std::byte* to, std::size_t bytes) const {
  for (std::size_t done = 0; done < bytes;) {
    const ssize_t got = ::pread(fd_.get(), to + done, bytes - done, position + done);
    if (got == 0) throw Error("was cut short while it was read");
    if (got < 0 && errno != EINTR) throw_errno("cannot be read");
    if (got > 0) done += got;
  }
}

std::string InputFile::read_start(std::size_t bytes) const {
  std::string text(bytes, '\0');
  read(0, reinterpret_cast<std::byte*>(text.data()), bytes);
  return text;
}

std::shared_ptr<const std::byte> InputFile::map(std::uint64_t position, std::size_t bytes) const {
  constexpr int populate_read = 22;  // MADV_POPULATE_READ, which older C libraries do not define.
  const std::size_t lead = position % ::sysconf(_SC_PAGESIZE);
  void* const start =
      ::mmap(nullptr, lead + bytes, PROT_READ, MAP_SHARED, fd_.get(), position - lead);
  if (start == MAP_FAILED) return nullptr;
  const std::shared_ptr<const std::byte> mapping(
      static_cast<const std::byte*>(start) + lead,
      [start, length = lead + bytes](const std::byte*) { ::munmap(start, length); });
  return ::madvise(start, lead + bytes, populate_read) == 0 ? mapping : nullptr;
}

}  // namespace cohort::detail
