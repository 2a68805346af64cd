#include "model/native_file.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <utility>

#include "base/bytes.h"
#include "base/checksum.h"

namespace kapitsa {
namespace {

constexpr int kMaxRows = 1 << 24;
constexpr int kMappedAlignment = 16;  // of a kernel's widest load; our own files always have it

int block_of(const NativeFile& file, std::string_view matrix, int columns) {
  const std::string name = std::string(matrix) + kRotationBlockSuffix;
  if (!file.has(name)) return rotation_block(columns);
  const MatrixShape shape = file.entry(name).shape;
  float stored = 0;
  if (shape.type == DType::kF32 && shape.bytes() == sizeof stored)
    std::memcpy(&stored, file.read(name).data(), sizeof stored);
  for (int block = kShortestRotation; block <= kLongestRotation; block *= 2) {
    if (stored == static_cast<float>(block) && columns % block == 0) return block;
  }
  fail(file.path(), ": ", name, " must be one f32, a power of two from ", kShortestRotation, " to ",
       kLongestRotation, " that divides ", columns);
}

}  // namespace

NativeFile::NativeFile(std::string path) : file_(std::move(path), File::Mode::kRead) {
  NativeHeader header = {};
  const int64_t size = file_.size();
  if (std::cmp_greater_equal(size, sizeof header)) {
    file_.read(0, std::as_writable_bytes(std::span(&header, 1)));
  }
  require<Damaged>(header.magic == kNativeMagic, file_.path(), " is not a Kapitsa model file");
  require<Damaged>(header.version > 0, file_.path(), " is damaged: it has no format version");
  require<Damaged>(header.version <= kNativeVersion, file_.path(), " has format version ",
                   header.version, ", but this Kapitsa reads up to version ", kNativeVersion,
                   ": upgrade Kapitsa, or convert the model again with this one");
  require<Damaged>(header.directory_offset >= 0 && header.directory_offset <= size &&
                       header.directory_size == size - header.directory_offset,
                   file_.path(),
                   " is truncated or damaged: its directory does not end at its last byte");
  read_directory(header);
}

NativeFile::NativeFile(std::string path, Entries entries)
    : file_(std::move(path), File::Mode::kRead), entries_(std::move(entries)) {}

void NativeFile::read_directory(const NativeHeader& header) {
  std::string directory(header.directory_size, '\0');
  const auto bytes = std::as_writable_bytes(std::span(directory));
  file_.read(header.directory_offset, bytes);
  require<Damaged>(checksum(bytes, 0) == header.directory_checksum, path(),
                   " is damaged: its directory fails its checksum");

  int64_t end = sizeof header;
  for (ByteReader in(directory); !in.done();) {
    const std::string_view name = in.get_text();
    NativeEntry entry;
    MatrixShape& shape = entry.shape;
    shape.type = in.get<DType>();
    shape.rows = in.get<int32_t>();
    shape.cols = in.get<int32_t>();
    entry.offset = in.get<int64_t>();
    entry.checksum = in.get<uint64_t>();
    const bool valid = static_cast<int>(shape.type) < kDTypeCount && shape.rows > 0 &&
                       shape.rows <= kMaxRows && shape.cols >= (shape.rows > 1 ? 1 : 0) &&
                       entry.offset >= end &&
                       shape.bytes() <= header.directory_offset - entry.offset;
    require<Damaged>(valid && entries_.emplace(name, entry).second, path(), " is damaged: entry ",
                     name, " is repeated, or has an impossible type, shape or place");
    end = entry.offset + shape.bytes();
  }
}

const NativeEntry& NativeFile::entry(std::string_view name) const {
  const auto found = entries_.find(name);
  require(found != entries_.end(), path(), " has no entry ", name);
  return found->second;
}

int64_t NativeFile::weight_bytes() const {
  int64_t bytes = 0;
  for (const auto& [name, entry] : entries_) {
    if (entry.shape.type != DType::kBytes) bytes += entry.shape.bytes();
  }
  return bytes;
}

void NativeFile::verify(std::string_view name, uint64_t sum) const {
  require<Damaged>(sum == entry(name).checksum, path(), " is damaged: ", name,
                   " fails its checksum");
}

std::string NativeFile::read(std::string_view name) const {
  const NativeEntry& stored = entry(name);
  std::string contents(stored.shape.bytes(), '\0');
  const auto bytes = std::as_writable_bytes(std::span(contents));
  file_.read(stored.offset, bytes);
  const std::byte* scales = bytes.data() + (stored.scales_offset(0) - stored.offset);
  verify(name, checksum_rows(stored.shape, 0, stored.shape.rows, bytes.data(), scales));
  return contents;
}

std::unique_ptr<Matrix> NativeFile::load_matrix(std::string_view name, int parts,
                                                Backend& backend) const {
  std::unique_ptr<Matrix> matrix = load_weights(name, parts, backend);
  load_rotation(name, *matrix, backend);
  return matrix;
}

void NativeFile::load_rotation(std::string_view name, Matrix& matrix, Backend& backend) const {
  const std::string rotation = std::string(name) + kRotationSuffix;
  if (!has(rotation)) return;
  const auto [type, rows, cols] = entry(rotation).shape;
  require(type == DType::kF32 && rows == 1 && cols == matrix.shape().cols &&
              cols % kShortestRotation == 0 && is_quantized(matrix.shape().type),
          path(), ": ", rotation,
          " must be one f32 for each column of a quantised matrix, and those a multiple of ",
          kShortestRotation);
  const std::string bytes = read(rotation);
  Buffer factors = backend.allocate(bytes.size());
  std::ranges::copy(std::as_bytes(std::span(bytes)), factors.get());
  matrix.rotate_input(std::move(factors), block_of(*this, name, cols), entry(rotation).checksum);
}

std::unique_ptr<Matrix> NativeFile::load_weights(std::string_view name, int parts,
                                                 Backend& backend) const {
  const NativeEntry& stored = entry(name);
  const MatrixShape shape = stored.shape;
  require(shape.type != DType::kBytes && shape.cols > 0, path(), ": ", name, " is not a matrix");
  if (stored.offset % kMappedAlignment == 0) {
    auto mapped = backend.map_matrix(shape, parts, [&] {
      Mapping mapping = file_.map(stored.offset, shape.bytes());
      const std::byte* values = mapping.pages.get() + mapping.offset;
      const std::byte* scales = values + (stored.scales_offset(0) - stored.offset);
      verify(name, checksum_rows(shape, 0, shape.rows, values, scales));
      return mapping;
    });
    if (mapped) return mapped;
  }

  std::atomic<uint64_t> sum = 0;
  auto matrix = backend.load_matrix(
      shape, parts, [&](int first, int count, std::byte* values, std::byte* scales) {
        const auto rows = static_cast<size_t>(count);
        file_.read(stored.values_offset(first), {values, rows * shape.value_bytes_per_row()});
        file_.read(stored.scales_offset(first), {scales, rows * shape.scale_bytes_per_row()});
        sum += checksum_rows(shape, first, count, values, scales);
      });
  verify(name, sum);
  return matrix;
}

}  // namespace kapitsa
