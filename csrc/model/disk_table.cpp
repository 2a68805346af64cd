#include "model/disk_table.h"

#include <algorithm>

#include "base/check.h"

namespace kapitsa {
namespace {

constexpr int64_t kMostRows = int64_t{1} << 32;  // of a shard
constexpr int64_t kMostRowBytes = 1 << 16;

void require_unchanged(bool unchanged, const std::string& path) {
  require<Damaged>(unchanged, "the n-gram table is read from ", path,
                   ", which was moved or changed after the model was converted: load the "
                   "checkpoint again");
}

}  // namespace

DiskTable::DiskTable(const NativeFile& file, const std::string& name, int columns)
    : file_(file.duplicate()), columns_(columns) {
  const std::string list = file.read(name);
  for (ByteReader in(list); !in.done();) add_shard(file, in);
}

void DiskTable::add_shard(const NativeFile& file, ByteReader& in) {
  const std::string_view coding = in.get_text();
  Shard shard = {.coding = find_row_coding(coding), .factor = in.get<float>()};
  require(shard.coding != nullptr, "an n-gram table of type ", coding, " is not supported");
  const auto rows = in.get<int64_t>();
  const auto planes = in.get<int32_t>();
  require(rows > 0 && rows <= kMostRows && planes <= kMostPlanes, file.path(),
          ": a shard of its n-gram table has an impossible size");
  std::array<int64_t, kMostPlanes> bytes = {};
  for (int at = 0; at < planes; ++at) {
    bytes[at] = shard.planes.emplace_back(plane(file, in, rows)).row_bytes;
  }
  require(shard.coding->fits(columns_, bytes), file.path(), ": its n-gram table does not have ",
          columns_, " columns");
  shards_.push_back(std::move(shard));
  starts_.push_back(starts_.back() + rows);
}

DiskTable::Plane DiskTable::plane(const NativeFile& file, ByteReader& in, int64_t rows) {
  const std::string place(in.get_text());
  Plane plane = {.row_bytes = in.get<int64_t>()};
  int64_t room = 0;
  if (place.starts_with('/')) {
    plane.offset = in.get<int64_t>();
    plane.source = &source(place, in.get<File::Stamp>());
    room = plane.offset >= 0 ? plane.source->stamp.size - plane.offset : 0;
  } else {
    plane.offset = file.entry(place).offset;
    room = file.entry(place).shape.bytes();
  }
  require(plane.row_bytes > 0 && plane.row_bytes <= kMostRowBytes && rows * plane.row_bytes <= room,
          file.path(), ": a shard of its n-gram table does not fit in ", place);
  return plane;
}

// The stamp is compared first, so that a native file cannot make us open what it likes.
const DiskTable::Source& DiskTable::source(const std::string& path, File::Stamp stamp) {
  const auto found = std::ranges::find_if(sources_, [&](const Source& source) {
    return source.file.path() == path && source.stamp == stamp;
  });
  if (found != sources_.end()) return *found;
  require_unchanged(stamp.size >= 0 && File::stamp_of(path) == stamp, path);
  return sources_.emplace_back(path, stamp);
}

const File& DiskTable::file_of(const Plane& plane) const {
  return plane.source != nullptr ? plane.source->file : file_;
}

std::pair<const DiskTable::Shard&, int64_t> DiskTable::place_of(int64_t row) const {
  const auto shard = std::ranges::upper_bound(starts_, row) - starts_.begin() - 1;
  return {shards_[shard], row - starts_[shard]};
}

void DiskTable::expect(std::span<const int64_t> rows) const {
  for (const int64_t row : rows) {
    const auto [shard, own] = place_of(row);
    for (const Plane& plane : shard.planes) {
      file_of(plane).expect(plane.offset + own * plane.row_bytes, plane.row_bytes);
    }
  }
}

// A write changes a file's stamp before its bytes, so stamps are compared after the reads.
void DiskTable::read(std::span<const int64_t> rows, float* out) const {
  std::array<std::vector<std::byte>, kMostPlanes> buffers;
  std::vector<const Source*> used;
  for (const int64_t row : rows) {
    const auto [shard, own] = place_of(row);
    RowBytes bytes = {};
    for (int at = 0; at < count_of(shard.planes); ++at) {
      const Plane& plane = shard.planes[at];
      buffers[at].resize(plane.row_bytes);
      file_of(plane).read(plane.offset + own * plane.row_bytes, buffers[at]);
      bytes[at] = buffers[at];
      if (plane.source != nullptr && std::ranges::count(used, plane.source) == 0) {
        used.push_back(plane.source);
      }
    }
    const std::span<float> weights(out, columns_);
    shard.coding->decode(bytes, weights);
    for (float& weight : weights) weight *= shard.factor;
    out += columns_;
  }
  for (const Source* source : used) {
    require_unchanged(source->file.stamp() == source->stamp, source->file.path());
  }
}

}  // namespace kapitsa
