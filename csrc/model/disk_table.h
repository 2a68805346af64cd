#pragma once

#include <span>
#include <string>
#include <vector>

#include "model/native_file.h"

namespace kapitsa {

// A table of which a token reads a few rows, and that therefore stays in its file. Its pieces are
// the tensors NAME0, NAME1 and so on. Nothing reads all of it, so its checksums go unchecked.
class DiskTable {
 public:
  DiskTable(const NativeFile& file, const std::string& name, int columns);

  int64_t rows() const { return starts_.back(); }

  // It asks the disk for all of the rows before it waits for the first.
  void read(std::span<const int64_t> rows, float* out) const;

 private:
  // The piece, and the row within it.
  std::pair<const NativeEntry&, int> place_of(int64_t row) const;

  File file_;
  std::vector<NativeEntry> pieces_;
  std::vector<int64_t> starts_ = {0};  // of each piece, and then the end
};

}  // namespace kapitsa
