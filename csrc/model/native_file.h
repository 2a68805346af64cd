#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "backend/backend.h"
#include "base/file.h"
#include "model/native_format.h"

namespace kapitsa {

// An open native file. It trusts nothing in it: every entry is checked to lie within the file, and
// whatever is read is checked against its checksum.
class NativeFile {
 public:
  using Entries = std::map<std::string, NativeEntry, std::less<>>;

  explicit NativeFile(std::string path);
  // One that is still being written, and has no directory yet.
  NativeFile(std::string path, Entries entries);

  const std::string& path() const { return file_.path(); }
  File duplicate() const { return file_.duplicate(); }
  int64_t size() const { return file_.size(); }
  const Entries& entries() const { return entries_; }
  bool has(std::string_view name) const { return entries_.contains(name); }
  const NativeEntry& entry(std::string_view name) const;

  int64_t weight_bytes() const;  // of all its tensors

  // The stored bytes of an entry.
  std::string read(std::string_view name) const;
  // With its rotation, if it has one.
  std::unique_ptr<Matrix> load_matrix(std::string_view name, int parts, Backend& backend) const;
  // Gives a matrix the rotation of the one of this name.
  void load_rotation(std::string_view name, Matrix& matrix, Backend& backend) const;

 private:
  void read_directory(const NativeHeader& header);
  std::unique_ptr<Matrix> load_weights(std::string_view name, int parts, Backend& backend) const;
  void verify(std::string_view name, uint64_t sum) const;

  File file_;
  Entries entries_;
};

}  // namespace kapitsa
