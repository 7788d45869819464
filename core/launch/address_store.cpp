#include "launch/address_store.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <system_error>

#include "cohort/error.hpp"
#include "os/system.hpp"
#include "os/text.hpp"

namespace cohort::detail {
namespace {

// In bytes. A longer text was not written by cohort.
constexpr std::size_t longest_address = 4096;

constexpr const char* not_written = "rank 0 has not left its address there";

template <class Integer>
std::string bytes_of(Integer value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

// A request is a type byte and its arguments, with integers in this machine's byte order.
class TorchrunStore final : public AddressStore {
 public:
  explicit TorchrunStore(const Endpoint& server)
      : AddressStore("torchrun's store at " + server.text()), server_(server) {}

  // SET has no reply, so the key's value is always asked for. GET would do on the libuv server, but
  // the older one drops a client that GETs a missing key. A COMPARE_SET that cannot match changes
  // nothing, and answers with the value or, if there is none, with what was expected.
  std::optional<std::string> exchange(const std::string& text, Deadline deadline,
                                      std::string& reason) override {
    constexpr std::string_view absent = "-";
    std::string request = text.empty() ? "" : set + blob(key) + blob(text);
    if (!connection_) {
      connection_ = try_connect(server_, deadline, reason);
      if (!connection_) return std::nullopt;
      request.insert(0, validate + bytes_of(magic));
    }
    request += compare_set + blob(key) + blob(absent) + blob(absent);
    std::uint64_t size = 0;
    if (send_all(connection_.get(), request, deadline) &&
        receive_all(connection_.get(), &size, sizeof size, deadline) && size <= longest_address) {
      std::string value(size, '\0');
      if (receive_all(connection_.get(), value.data(), size, deadline)) {
        if (value != absent) return value;
        reason = not_written;
        return std::nullopt;
      }
    }
    connection_.reset();
    reason = "it does not answer as the store of PyTorch 2.2 or later does";
    return std::nullopt;
  }

 private:
  static constexpr char validate = 0;
  static constexpr char set = 1;
  static constexpr char compare_set = 2;
  static constexpr std::uint32_t magic = 0x3C85F7CE;
  static constexpr std::string_view key = "/cohort/address";

  static std::string blob(std::string_view text) {
    return bytes_of<std::uint64_t>(text.size()).append(text);
  }

  Endpoint server_;
  Fd connection_;
};

class HorovodStore final : public AddressStore {
 public:
  explicit HorovodStore(const Endpoint& server)
      : AddressStore("horovodrun's store at " + server.text()), server_(server) {}

  // In HTTP/1.0 the reply ends where the connection does.
  std::optional<std::string> exchange(const std::string& text, Deadline deadline,
                                      std::string& reason) override {
    const Fd connection = try_connect(server_, deadline, reason);
    if (!connection) return std::nullopt;
    const std::string request =
        fmt::format("{} /cohort/address HTTP/1.0\r\nContent-Length: {}\r\n\r\n{}",
                    text.empty() ? "GET" : "PUT", text.size(), text);
    std::string reply(2 * longest_address, '\0');
    std::size_t size = 0;
    bool open = send_all(connection.get(), request, deadline);
    while (open && size < reply.size() && wait_for(connection.get(), POLLIN, deadline)) {
      const ssize_t got = ::recv(connection.get(), &reply[size], reply.size() - size, 0);
      if (got > 0) size += got;
      open = got > 0 || (got < 0 && (errno == EAGAIN || errno == EINTR));
    }
    reply.resize(size);
    const auto head = split(reply.substr(0, reply.find('\r')), ' ');
    const auto blank = reply.find("\r\n\r\n");
    if (open || blank == std::string::npos || head.size() < 2) {
      reason = "it does not answer in HTTP";
    } else if (head[1] == "200") {
      return text.empty() ? reply.substr(blank + 4) : text;
    } else {
      reason = head[1] == "404" ? not_written : "it answers with status " + quote(head[1]);
    }
    return std::nullopt;
  }

 private:
  Endpoint server_;
};

class SharedFile final : public AddressStore {
 public:
  explicit SharedFile(const std::string& path)
      : AddressStore("the file " + quote(path)), path_(path) {}

  ~SharedFile() override {
    std::string ignored;
    if (!written_.empty() && read(ignored) == written_) ::unlink(path_.c_str());
  }

  std::optional<std::string> exchange(const std::string& text, Deadline /*deadline*/,
                                      std::string& reason) override {
    if (text.empty()) return read(reason);
    check_replaceable();
    // After a rename, readers see either all of the text or none, on NFS too.
    const std::string draft = fmt::format("{}.{}", path_, random_token().substr(0, 8));
    Fd file(::open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
    if (!file || ::write(file.get(), text.data(), text.size()) != std::ssize(text) ||
        ::close(file.release()) != 0 || ::rename(draft.c_str(), path_.c_str()) != 0) {
      const int error = errno;
      ::unlink(draft.c_str());
      errno = error;
      throw_errno("cannot write " + name);
    }
    return written_ = text;
  }

 private:
  std::optional<std::string> read(std::string& reason) const {
    const Fd file(::open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    std::string text(longest_address, '\0');
    const ssize_t size = file ? ::read(file.get(), text.data(), text.size()) : -1;
    if (size < 0) {
      reason = errno == ENOENT ? not_written : std::generic_category().message(errno);
      return std::nullopt;
    }
    text.resize(size);
    return text;
  }

  // An earlier job of cohort or PyTorch leaves a small plain file. Anything else may be valuable.
  void check_replaceable() const {
    constexpr off_t largest_leftover = 1 << 20;
    struct stat status{};
    if (::stat(path_.c_str(), &status) != 0) return;
    if (!S_ISREG(status.st_mode) || status.st_size > largest_leftover) {
      throw Error(fmt::format(
          "init_method names {}, which is not a plain file of at most 1 MiB and so is no "
          "leftover of a job; name a file that may be replaced",
          quote(path_)));
    }
  }

  std::string path_;
  std::string written_;
};

}  // namespace

std::unique_ptr<AddressStore> torchrun_store(const Endpoint& server) {
  return std::make_unique<TorchrunStore>(server);
}

std::unique_ptr<AddressStore> horovod_store(const Endpoint& server) {
  return std::make_unique<HorovodStore>(server);
}

std::unique_ptr<AddressStore> shared_file(const std::string& path) {
  return std::make_unique<SharedFile>(path);
}

}  // namespace cohort::detail
