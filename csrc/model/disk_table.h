#pragma once

#include <deque>
#include <span>
#include <string>
#include <vector>

#include "base/bytes.h"
#include "model/native_file.h"
#include "model/row_coding.h"

namespace kapitsa {

// A table of which a token reads a few rows, and that therefore stays on disk as it was published.
// Nothing reads all of it, so no checksum guards it.
//
// The entry `layers.N.ngram.table` lists its shards in order. A text is a u32 length and its bytes.
//
//   shard   a text that names its planes' types, such as "q8_0" or "u32,bf16,bf16"; an f32 factor;
//           its rows as an i64; its count of planes as an i32; and then the planes
//   plane   a text for its place, and the bytes of a row as an i64
//
// A place is an absolute path to one of the checkpoint's files, or the name of another entry. With
// a path, the plane ends in an i64 offset into that file and the file's File::Stamp. The entry for
// plane P of shard K is `layers.N.ngram.table.K.P`, and has the checkpoint's bytes. Only `kapitsa
// convert` writes such entries, apart from rows that an adapter has changed.
class DiskTable {
 public:
  // Throws Damaged if one of the checkpoint's files has gone or changed.
  DiskTable(const NativeFile& file, const std::string& name, int columns);

  int64_t rows() const { return starts_.back(); }

  // Asks the disk for these rows, and does not wait.
  void expect(std::span<const int64_t> rows) const;
  // Throws as the constructor does, and so never gives rows of a file that has changed.
  void read(std::span<const int64_t> rows, float* out) const;

 private:
  struct Source {
    File file;
    File::Stamp stamp;

    Source(const std::string& path, File::Stamp expected)
        : file(path, File::Mode::kRead), stamp(expected) {}
  };
  struct Plane {
    const Source* source = nullptr;  // null for the native file
    int64_t offset = 0;
    int64_t row_bytes = 0;
  };
  struct Shard {
    const RowCoding* coding = nullptr;
    float factor = 1;
    std::vector<Plane> planes = {};
  };

  void add_shard(const NativeFile& file, ByteReader& in);
  Plane plane(const NativeFile& file, ByteReader& in, int64_t rows);
  const Source& source(const std::string& path, File::Stamp stamp);
  const File& file_of(const Plane& plane) const;
  std::pair<const Shard&, int64_t> place_of(int64_t row) const;  // and the row within it

  File file_;
  int columns_;
  std::deque<Source> sources_;
  std::vector<Shard> shards_;
  std::vector<int64_t> starts_ = {0};  // of each shard, and then the end
};

}  // namespace kapitsa
