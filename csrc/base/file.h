#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

namespace kapitsa {

// An open file, read and written at offsets. Reads may come from several threads at once.
class File {
 public:
  enum class Mode : uint8_t { kRead, kCreate };

  File(std::string path, Mode mode);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  const std::string& path() const { return path_; }
  int64_t size() const;
  void read(int64_t offset, std::span<std::byte> into) const;
  void write(int64_t offset, std::span<const std::byte> bytes);
  void sync();

 private:
  [[noreturn]] void fail_to(const char* verb) const;

  std::string path_;
  int descriptor_;
};

}  // namespace kapitsa
