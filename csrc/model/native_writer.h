#pragma once

#include <mutex>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/file.h"
#include "model/native_file.h"

namespace kapitsa {

// Writes a native file tensor by tensor, and a tensor in slices, so little is in memory at once.
// The header comes last: a file that was not finished cannot be opened.
class NativeWriter {
 public:
  explicit NativeWriter(std::string path) : file_(std::move(path), File::Mode::kCreate) {}

  void add_bytes(std::string name, std::string_view bytes);

  // Returns the tensor's number. A vector is a tensor of one row.
  int add_tensor(std::string name, MatrixShape shape);

  // Converts and writes whole rows, given as f32, f16 or bf16. A float tensor takes its own type,
  // and f32 takes any. Threads may write different rows at once, but not while an entry is added.
  void write_rows(int tensor, int first_row, DType source, std::span<const std::byte> rows);

  // The same for rows that are quantised already: an unsigned byte for each code, and the records.
  void write_codes(int tensor, int first_row, std::span<const uint8_t> codes,
                   std::span<const std::byte> records);

  // And for rows in the canonical layout.
  void write_planes(int tensor, int first_row, int count, const std::byte* values,
                    const std::byte* scales);

  int number_of(std::string_view name) const;

  // Lets go of a tensor's rows, for it to be written again in this type under the number returned.
  int retype(int tensor, DType type);

  // What has been written so far. A tensor that is incomplete fails its checksum.
  NativeFile written() const;

  void finish();

 private:
  struct Item {
    std::string name;
    NativeEntry entry;
    int rows_written = 0;
    bool replaced = false;
  };

  void close_gaps();

  File file_;
  std::vector<Item> items_;
  std::mutex totals_mutex_;  // guards each item's checksum and row count
  int64_t end_ = sizeof(NativeHeader);
};

}  // namespace kapitsa
