#include "engine/snapshot_folder.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <iomanip>
#include <random>
#include <sstream>
#include <utility>

#include "base/check.h"
#include "base/checksum.h"
#include "base/file.h"

namespace kapitsa {
namespace {

namespace fs = std::filesystem;

constexpr std::array kSuffixes = {".snapshot", ".block", ".partial"};  // by Kind
constexpr int kHexDigits = 16;
constexpr uint64_t kNameKey = 0x4B617069747361;  // "Kapitsa"
constexpr int kTrimsPerCapacity = 16;

}  // namespace

SnapshotFolder::SnapshotFolder(fs::path folder, int64_t capacity)
    : folder_(std::move(folder)), capacity_(capacity) {
  for (const Listed& file : list()) {
    if (file.name.kind == Kind::kPartial) remove(file.name);  // its writer was killed
  }
  trim(capacity_);
}

fs::path SnapshotFolder::path_of(Name name) const {
  std::ostringstream text;
  text << std::hex << std::setfill('0') << std::setw(kHexDigits) << name.sum
       << std::setw(kHexDigits) << mix(kNameKey, name.sum)
       << kSuffixes[static_cast<size_t>(name.kind)];
  return folder_ / text.str();
}

std::vector<SnapshotFolder::Listed> SnapshotFolder::list() const {
  std::vector<Listed> files;
  for (const fs::directory_entry& found : fs::directory_iterator(folder_)) {
    const std::string digits = found.path().filename().string().substr(0, kHexDigits);
    const auto* suffix = std::ranges::find(kSuffixes, found.path().extension().string());
    Name name = {static_cast<Kind>(suffix - kSuffixes.begin()), 0};
    std::from_chars(digits.data(), digits.data() + digits.size(), name.sum, 16);
    if (suffix == kSuffixes.end() || found.path() != path_of(name)) continue;
    succeeds([&] {  // another process may have just removed it
      files.push_back({name, found.last_write_time(), static_cast<int64_t>(found.file_size())});
    });
  }
  return files;
}

std::vector<uint64_t> SnapshotFolder::snapshots() const {
  std::vector<uint64_t> sums;
  for (const Listed& file : list()) {
    if (file.name.kind == Kind::kSnapshot) sums.push_back(file.name.sum);
  }
  return sums;
}

bool SnapshotFolder::write(Name name, std::span<const std::byte> bytes) {
  if (touch(name)) return false;
  const Name partial = {Kind::kPartial, mix(name.sum, std::random_device()())};
  try {
    File(path_of(partial), File::Mode::kCreatePrivate).write(0, bytes);
    touch(partial);  // by the clock that orders the others, which is finer than the kernel's
    fs::rename(path_of(partial), path_of(name));
  } catch (...) {
    remove(partial);
    throw;
  }
  room_ -= std::ssize(bytes);
  return true;
}

void SnapshotFolder::read(Name name, uint64_t key, std::span<std::byte> into) const {
  const File file(path_of(name), File::Mode::kRead);
  const bool whole = std::cmp_equal(file.size(), into.size());
  if (whole) file.read(0, into);
  if (whole && checksum(into, key) == name.sum) return;
  remove(name);
  fail(file.path(), " is damaged");
}

std::string SnapshotFolder::read(Name name, uint64_t key) const {
  std::string bytes(fs::file_size(path_of(name)), '\0');
  read(name, key, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

bool SnapshotFolder::has(Name name) const {
  std::error_code ignored;
  return fs::exists(path_of(name), ignored);
}

bool SnapshotFolder::touch(Name name) const {
  std::error_code error;
  fs::last_write_time(path_of(name), fs::file_time_type::clock::now(), error);
  return !error;
}

void SnapshotFolder::remove(Name name) const {
  std::error_code ignored;
  fs::remove(path_of(name), ignored);
}

bool SnapshotFolder::trim(int64_t spared) {
  if (room_ >= 0) return false;
  std::vector<Listed> files = list();
  std::ranges::sort(files, {}, &Listed::used);
  int64_t total = 0;
  for (const Listed& file : files) total += file.bytes;
  const int64_t step = capacity_ / kTrimsPerCapacity;
  const int64_t most = std::clamp(spared, capacity_ - step, capacity_);
  for (auto file = files.begin(); total > most; ++file) {
    remove(file->name);
    total -= file->bytes;
  }
  room_ = std::min(step, capacity_ - total);
  return true;
}

}  // namespace kapitsa
