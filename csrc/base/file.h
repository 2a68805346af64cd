#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>

namespace kapitsa {

// A page on Apple silicon, whose GPU can share only whole ones.
inline constexpr int64_t kSharedPageBytes = 16 << 10;

// Read-only pages of a file, which start and end at multiples of kSharedPageBytes.
struct Mapping {
  std::shared_ptr<std::byte> pages;
  size_t size = 0;
  size_t offset = 0;  // of the bytes that were asked for
};

// An open file, read and written at offsets. Reads may come from several threads at once.
class File {
 public:
  enum class Mode : uint8_t { kRead, kCreate, kCreatePrivate };

  // Changes whenever the file does. Times are in nanoseconds.
  struct Stamp {
    int64_t size = -1;
    int64_t modified = 0;
    int64_t changed = 0;
    uint64_t inode = 0;

    bool operator==(const Stamp&) const = default;
  };
  static Stamp stamp_of(const std::string& path);  // of size -1, unless it is a plain file

  File(std::string path, Mode mode);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  const std::string& path() const { return path_; }
  int64_t size() const { return stamp().size; }
  Stamp stamp() const;
  File duplicate() const;  // the same file, whatever has become of its name
  void read(int64_t offset, std::span<std::byte> into) const;
  // Tells the system that these bytes will be read soon.
  void expect(int64_t offset, int64_t bytes) const;
  // The mapping may outlive this object, and the file's name.
  Mapping map(int64_t offset, int64_t bytes) const;
  void write(int64_t offset, std::span<const std::byte> bytes);
  void truncate(int64_t size);
  void sync();

 private:
  File(std::string path, int descriptor) : path_(std::move(path)), descriptor_(descriptor) {}
  [[noreturn]] void fail_to(const char* verb) const;

  std::string path_;
  int descriptor_;
};

}  // namespace kapitsa
