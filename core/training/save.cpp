#include "training/save.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "call/buffers.hpp"
#include "cohort/detail/tensor_calls.hpp"
#include "group/access.hpp"
#include "os/output_file.hpp"
#include "os/printing.hpp"
#include "os/text.hpp"

namespace cohort {
namespace detail {
namespace {

// The folder, the save's id, the number of files, that of this rank's first, and this rank's files.
using SaveOrder = std::tuple<std::filesystem::path, std::string, std::size_t, std::size_t,
                             std::vector<FileContents>>;

std::vector<SaveOrder> order_save(const std::vector<std::vector<ShardOutline>>& shards_by_rank,
                                  const CheckpointCall& call) {
  std::vector<int> ranks(shards_by_rank.size());
  for (int rank = 0; rank < std::ssize(ranks); ++rank)
    ranks[rank] = call.comm().to_world_rank(rank);
  const SavePlan plan = plan_save(shards_by_rank, ranks);
  if (!plan.warning.empty()) warn_on_first_rank(plan.warning, call.comm());
  std::size_t count = 0;
  for (const auto& files : plan.files_by_rank) count += files.size();
  const Staging staging = Staging::begin(call.folder(), count);
  std::vector<SaveOrder> orders;
  std::size_t number = 1;
  for (const auto& files : plan.files_by_rank) {
    orders.emplace_back(staging.folder, staging.id, count, number, files);
    number += files.size();
  }
  return orders;
}

}  // namespace

Save::Save(const std::filesystem::path& folder, const std::vector<Shard>& shards,
           const Communicator& comm, const CallOptions& options, std::function<void()> after_commit)
    : call_("save", folder, comm, options),
      accelerator_(Access::group(comm).job().accelerator()),
      after_commit_(std::move(after_commit)) {
  std::vector<ShardOutline> outlines;
  const auto describe_own = [&] {
    outlines = outline_shards(shards);
    await_shards(shards, comm, options);
    for (std::size_t i = 0; i < shards.size(); ++i) outlines[i].sample = sample_of(shards[i].data);
    return outlines;
  };
  auto [resolved, id, count, number, files] =
      call_.consult(describe_own, [&](const auto& all) { return order_save(all, call_); });
  staging_ = {resolved, id, count};
  for (FileContents& contents : files) add_file(number++, std::move(contents), shards, outlines);
}

Save::~Save() {
  writer_.reset();
  if (failure_) print_line(call_.describe(text_of(failure_)));
}

// Ranks that claim the same piece with different values almost always differ at its ends already.
std::uint64_t Save::sample_of(const Buffer& data) const {
  const Buffer bytes = as_bytes(data);
  const std::size_t length = std::min<std::size_t>(bytes.count(), 4096);
  std::string sample(2 * length, '\0');
  for (std::size_t end = 0; end < 2 && length != 0; ++end) {
    const Buffer from = bytes.slice(end * (bytes.count() - length), length);
    const Buffer to = as_bytes(Buffer(sample)).slice(end * length, length);
    data.device() == Device{} ? copy(from, to) : copy_with_device(accelerator_, from, to);
  }
  return stable_hash(sample);
}

void Save::add_file(std::size_t number, FileContents contents, const std::vector<Shard>& shards,
                    const std::vector<ShardOutline>& outlines) {
  // With the widest types first, every element is aligned in the file.
  std::ranges::sort(contents, std::greater(),
                    [&](std::size_t index) { return size_of(outlines[index].type); });
  File& file = files_.emplace_back();
  file.name = checkpoint_file_name(number, staging_.files);
  file.header.mark = {staging_.id, number, staging_.files};
  for (const std::size_t index : contents) {
    const ShardOutline& shard = outlines[index];
    file.memory.push_back(as_bytes(shards[index].data));
    file.header.entries.push_back({shard.name, std::string(dtype_of(shard.type)), shard.box,
                                   shard.whole, file.memory.back().count()});
  }
}

void Save::take_copy() {
  std::vector<Buffer> all;
  for (const File& file : files_) all.insert(all.end(), file.memory.begin(), file.memory.end());
  std::byte* next = copy_.emplace(std::move(all), nullptr).data();
  for (File& file : files_) {
    for (Buffer& memory : file.memory)
      memory = Buffer(std::exchange(next, next + memory.count()), memory.count());
  }
}

void Save::write_file(const File& file) const {
  const std::string header = format_header(file.header);
  if (std::error_code ignored; !std::filesystem::exists(staging_.path(), ignored)) {
    throw Error(
        "the folder that rank 0 has prepared is not there; all ranks must share one file system, "
        "and one job at a time may save to a folder");
  }
  std::string tensor;
  const auto write_all = [&](std::ostream& out) {
    out << header;
    Scratch scratch;
    for (std::size_t i = 0; i < file.memory.size() && out; ++i) {
      tensor = ", with tensor " + quote(file.header.entries[i].name);
      for (std::size_t first = 0; first < file.memory[i].count(); first += device_chunk_bytes) {
        Buffer chunk = clip(file.memory[i], first, device_chunk_bytes);
        if (chunk.device() != Device{}) {
          const Buffer on_host = scratch.get(chunk.count());
          copy_with_device(accelerator_, std::exchange(chunk, on_host), on_host);
        }
        out.write(static_cast<const char*>(chunk.data()),
                  static_cast<std::streamsize>(chunk.count()));
      }
    }
  };
  try {
    replace_file(staging_.path() / file.name, write_all);
  } catch (const Error&) {
    throw Error(
        fmt::format("file {}{}: {}", quote(file.name), tensor, text_of(std::current_exception())));
  }
}

bool Save::try_commit() {
  if (!staging_.try_commit()) return false;
  if (after_commit_) after_commit_();
  return true;
}

void Save::write() noexcept {
  try {
    for (const File& file : files_) write_file(file);
    copy_.reset();
    has_committed_ = !files_.empty() && try_commit();
  } catch (...) {
    copy_.reset();
    failure_ = std::current_exception();
  }
}

void Save::write_in_background(SaveFrom from) noexcept try {
  if (from == SaveFrom::copy) take_copy();
  writer_.emplace([this] { write(); });
} catch (...) {
  failure_ = std::current_exception();
}

bool Save::is_written() const { return !writer_ || writer_->is_done(); }

void Save::finish() {
  writer_.reset();
  using Report = std::pair<bool, std::string>;  // Whether a rank has committed, and its failure.
  const auto report = [&] {
    return Report(has_committed_, failure_ ? text_of(std::exchange(failure_, nullptr)) : "");
  };
  const auto conclude = [&](const std::vector<Report>& reports) {
    for (int index = 0; index < std::ssize(reports); ++index) {
      if (reports[index].second.empty()) continue;
      discard_folder(staging_.path());
      const int rank = call_.comm().to_world_rank(index);
      throw Error(fmt::format("on rank {}, {}", rank, reports[index].second), rank);
    }
    // On a network's file system, even the last rank may not have seen the others' files yet.
    if (std::ranges::none_of(reports, &Report::first) && !try_commit()) {
      discard_folder(staging_.path());
      throw Error("files that the ranks have written are gone; is another job saving there?");
    }
    return std::vector<int>(reports.size());
  };
  static_cast<void>(call_.consult(report, conclude));
}

}  // namespace detail

void save_sharded(const std::filesystem::path& folder, const std::vector<Shard>& shards,
                  const Communicator& comm, const CallOptions& options) {
  detail::Save save(folder, shards, comm, options);
  save.write();
  save.finish();
}

PendingSave save_sharded_async(const std::filesystem::path& folder,
                               const std::vector<Shard>& shards, SaveFrom from,
                               const Communicator& comm, const CallOptions& options) {
  auto save = std::make_unique<detail::Save>(folder, shards, comm, options);
  save->write_in_background(from);
  return PendingSave(std::move(save));
}

PendingSave::PendingSave() noexcept = default;
PendingSave::PendingSave(std::unique_ptr<detail::Save> save) noexcept : save_(std::move(save)) {}
PendingSave::PendingSave(PendingSave&& other) noexcept = default;
PendingSave& PendingSave::operator=(PendingSave&& other) noexcept = default;
PendingSave::~PendingSave() = default;

void PendingSave::wait() {
  if (const std::unique_ptr<detail::Save> save = std::move(save_)) save->finish();
}

bool PendingSave::done() const { return save_ == nullptr || save_->is_written(); }

}  // namespace cohort
