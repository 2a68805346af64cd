#include "base/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "base/check.h"
#include "base/numbers.h"

namespace kapitsa {
namespace {

File::Stamp stamp_from(const struct stat& status) {
  const auto nanoseconds = [](timespec time) { return time.tv_sec * 1'000'000'000 + time.tv_nsec; };
#ifdef __APPLE__
  return {status.st_size, nanoseconds(status.st_mtimespec), nanoseconds(status.st_ctimespec),
          status.st_ino};
#else
  return {status.st_size, nanoseconds(status.st_mtim), nanoseconds(status.st_ctim), status.st_ino};
#endif
}

}  // namespace

File::Stamp File::stamp_of(const std::string& path) {
  struct stat status = {};
  const bool plain = ::stat(path.c_str(), &status) == 0 && S_ISREG(status.st_mode);
  return plain ? stamp_from(status) : Stamp{};
}

File::File(std::string path, Mode mode) : path_(std::move(path)) {
  const int flags = mode == Mode::kRead ? O_RDONLY : O_RDWR | O_CREAT | O_TRUNC;
  descriptor_ =
      ::open(path_.c_str(), flags | O_CLOEXEC, mode == Mode::kCreatePrivate ? 0600 : 0666);
  if (descriptor_ < 0) fail_to("open");
}

File::~File() { ::close(descriptor_); }

File::Stamp File::stamp() const {
  struct stat status = {};
  if (::fstat(descriptor_, &status) != 0) fail_to("inspect");
  return stamp_from(status);
}

void File::read(int64_t offset, std::span<std::byte> into) const {
  while (!into.empty()) {
    const ssize_t got = ::pread(descriptor_, into.data(), into.size(), offset);
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) fail_to("read");
    require<Damaged>(got > 0, path_, " is truncated: it ends before byte ", offset + 1);
    into = into.subspan(got);
    offset += got;
  }
}

File File::duplicate() const {
  const int descriptor = ::fcntl(descriptor_, F_DUPFD_CLOEXEC, 0);
  if (descriptor < 0) fail_to("open");
  return {path_, descriptor};
}

// Only a hint, so a refusal is no error.
void File::expect(int64_t offset, int64_t bytes) const {
  if (bytes == 0) return;
#ifdef __APPLE__
  radvisory advice = {.ra_offset = offset, .ra_count = static_cast<int>(bytes)};
  ::fcntl(descriptor_, F_RDADVISE, &advice);
#else
  ::posix_fadvise(descriptor_, offset, bytes, POSIX_FADV_WILLNEED);
#endif
}

Mapping File::map(int64_t offset, int64_t bytes) const {
  require<Damaged>(offset + bytes <= size(), path_, " is truncated: it ends before byte ",
                   offset + bytes);
  const int64_t first = offset / kSharedPageBytes * kSharedPageBytes;
  const auto length = static_cast<size_t>(round_up(offset + bytes, kSharedPageBytes) - first);

  // The system's own pages may be smaller, so the mapping is aligned within a reservation.
  const size_t reserved = length + kSharedPageBytes;
  void* base = ::mmap(nullptr, reserved, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED) fail_to("map");
  void* start = base;
  size_t space = reserved;
  std::align(kSharedPageBytes, length, start, space);
  std::shared_ptr<std::byte> pages(static_cast<std::byte*>(start),
                                   [base, reserved](std::byte*) { ::munmap(base, reserved); });
  if (::mmap(start, length, PROT_READ, MAP_SHARED | MAP_FIXED, descriptor_, first) == MAP_FAILED) {
    fail_to("map");
  }
  ::madvise(start, length, MADV_WILLNEED);  // only a hint, so a refusal is no error
  return {std::move(pages), length, static_cast<size_t>(offset - first)};
}

// NOLINTNEXTLINE(readability-make-member-function-const): it changes the file
void File::write(int64_t offset, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t put = ::pwrite(descriptor_, bytes.data(), bytes.size(), offset);
    if (put < 0 && errno == EINTR) continue;
    if (put <= 0) fail_to("write");
    bytes = bytes.subspan(put);
    offset += put;
  }
}

// NOLINTNEXTLINE(readability-make-member-function-const): it changes the file
void File::truncate(int64_t size) {
  if (::ftruncate(descriptor_, size) != 0) fail_to("write");
}

// NOLINTNEXTLINE(readability-make-member-function-const): it changes the file
void File::sync() {
  if (::fsync(descriptor_) != 0) fail_to("write");
}

void File::fail_to(const char* verb) const {
  fail("cannot ", verb, " ", path_, ": ", std::generic_category().message(errno));
}

}  // namespace kapitsa
