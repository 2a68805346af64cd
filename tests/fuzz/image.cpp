#include "image.h"

#include <cstring>
#include <utility>
#include <vector>

#include "base/bytes.h"
#include "base/checksum.h"
#include "model/native_format.h"

namespace kapitsa::fuzz {
namespace {

// In the directory, beside an entry's name: that name's length, its shape, offset and checksum.
constexpr size_t kEntryBytes = 4 + sizeof(DType) + 4 + 4 + 8 + 8;

struct Listed {
  std::string name;
  NativeEntry entry;
  size_t checksum_at = 0;
};

struct Directory {
  NativeHeader header = {};
  std::vector<Listed> entries;  // those that lie within the file
};

std::optional<Directory> list(std::string_view file) {
  Directory directory;
  if (file.size() < sizeof directory.header) return std::nullopt;
  std::memcpy(&directory.header, file.data(), sizeof directory.header);
  auto at = static_cast<size_t>(directory.header.directory_offset);
  if (at > file.size()) return std::nullopt;
  try {
    for (ByteReader in(file.substr(at)); !in.done();) {
      const std::string name(in.get_text());
      const NativeEntry entry = {{in.get<DType>(), in.get<int32_t>(), in.get<int32_t>()},
                                 in.get<int64_t>(),
                                 in.get<uint64_t>()};
      at += name.size() + kEntryBytes;
      const MatrixShape shape = entry.shape;
      if (static_cast<int>(shape.type) < kDTypeCount && shape.rows > 0 &&
          shape.rows <= kLargestFile && shape.cols >= 0 && entry.offset >= 0 &&
          shape.bytes() <= std::ssize(file) - entry.offset) {
        directory.entries.push_back({name, entry, at - sizeof entry.checksum});
      }
    }
  } catch (const Error&) {
    return directory;
  }
  return directory;
}

}  // namespace

Entry bytes_entry(std::string bytes) {
  const MatrixShape shape = {DType::kBytes, 1, count_of(bytes)};
  return {shape, std::move(bytes)};
}

Entry random_tensor(MatrixShape shape, Random& random) {
  const DType floats = is_quantized(shape.type) ? format_of(shape.type).float_type : shape.type;
  const unsigned exponent = floats == DType::kF16 ? 0x34 : 0x3E;
  const unsigned varying = shape.rows > 1 ? 0x81 : 0x01;
  std::string bytes(shape.bytes(), '\0');
  for (char& byte : bytes) byte = static_cast<char>(exponent | (random() >> 8 & varying));
  return {shape, std::move(bytes)};
}

std::optional<Image> parse(std::string_view file) {
  const std::optional<Directory> directory = list(file);
  if (!directory || directory->entries.empty()) return std::nullopt;
  Image image;
  for (const auto& [name, entry, checksum_at] : directory->entries) {
    image[name] = {entry.shape, std::string(file.substr(entry.offset, entry.shape.bytes()))};
  }
  return image;
}

std::string serialize(const Image& image) {
  std::string file(sizeof(NativeHeader), '\0');
  ByteWriter directory;
  for (const auto& [name, entry] : image) {
    directory.put_text(name);
    directory.put(entry.shape.type);
    directory.put<int32_t>(entry.shape.rows);
    directory.put<int32_t>(entry.shape.cols);
    directory.put<int64_t>(std::ssize(file));
    directory.put<uint64_t>(0);
    file += entry.bytes;
  }
  const NativeHeader header = {kNativeMagic, kNativeVersion, std::ssize(file),
                               std::ssize(directory.bytes()), 0};
  std::memcpy(file.data(), &header, sizeof header);
  file += directory.bytes();
  repair_checksums(file);
  return file;
}

void repair_checksums(std::string& file) {
  std::optional<Directory> directory = list(file);
  if (!directory) return;
  const auto bytes = std::as_bytes(std::span(file));
  for (const auto& [name, entry, checksum_at] : directory->entries) {
    const uint64_t sum =
        checksum_rows(entry.shape, 0, entry.shape.rows, bytes.data() + entry.offset,
                      bytes.data() + entry.scales_offset(0));
    std::memcpy(&file[checksum_at], &sum, sizeof sum);
  }
  NativeHeader& header = directory->header;
  header.directory_checksum = checksum(bytes.subspan(header.directory_offset), 0);
  std::memcpy(file.data(), &header, sizeof header);
}

}  // namespace kapitsa::fuzz
