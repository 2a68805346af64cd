#include "model/native_writer.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "base/bytes.h"
#include "base/checksum.h"
#include "base/codes.h"
#include "model/quantize.h"

namespace kapitsa {
namespace {

constexpr int64_t kVectorAlignment = 64;
constexpr int64_t kCopyBytes = 1 << 20;

// A matrix starts a page, so that a GPU can map it.
int64_t next_offset(int64_t end, MatrixShape shape) {
  return round_up(end, shape.rows > 1 ? kSharedPageBytes : kVectorAlignment);
}

}  // namespace

int NativeWriter::add_tensor(std::string name, MatrixShape shape) {
  require(shape.rows > 0 && shape.cols >= 0, "tensor ", name, " has an empty shape");
  const int64_t offset = next_offset(end_, shape);
  end_ = offset + shape.bytes();
  items_.push_back({.name = std::move(name), .entry = {.shape = shape, .offset = offset}});
  return count_of(items_) - 1;
}

void NativeWriter::add_bytes(std::string name, std::string_view bytes) {
  require(bytes.size() <= std::numeric_limits<int>::max(), name, " is too large to store");
  const int index = add_tensor(std::move(name), {DType::kBytes, 1, count_of(bytes)});
  write_planes(index, 0, 1, reinterpret_cast<const std::byte*>(bytes.data()), nullptr);
}

void NativeWriter::write_rows(int tensor, int first_row, DType source,
                              std::span<const std::byte> rows) {
  const Item& item = items_.at(tensor);
  const MatrixShape shape = item.entry.shape;
  const bool quantized = shape.type >= DType::kQ8 && shape.type <= DType::kQ6;
  require(source != DType::kBytes && !is_quantized(source) &&
              (quantized || shape.type == source || shape.type == DType::kF32),
          "cannot store ", dtype_name(source), " values as ", dtype_name(shape.type));
  const int64_t source_bytes = MatrixShape{source, 1, shape.cols}.bytes();
  require(source_bytes > 0 && std::ssize(rows) % source_bytes == 0 && first_row >= 0 &&
              first_row + std::ssize(rows) / source_bytes <= shape.rows,
          "the data for tensor ", item.name, " does not match its shape");

  const auto count = static_cast<int>(std::ssize(rows) / source_bytes);
  std::vector<float> floats(shape.cols);
  std::vector<std::byte> values(count * shape.value_bytes_per_row());
  std::vector<std::byte> scales(count * shape.scale_bytes_per_row());
  for (int row = 0; row < count; ++row) {
    const std::byte* from = &rows[row * source_bytes];
    std::byte* to = &values[row * shape.value_bytes_per_row()];
    read_weights(source, from, first_row + row, quantized, floats);
    if (quantized) {
      quantize_weights(floats, shape.type, to, &scales[row * shape.scale_bytes_per_row()]);
    } else {
      std::memcpy(to, shape.type == source ? static_cast<const void*>(from) : floats.data(),
                  shape.value_bytes_per_row());
    }
  }
  write_planes(tensor, first_row, count, values.data(), scales.data());
}

void NativeWriter::write_codes(int tensor, int first_row, std::span<const uint8_t> codes,
                               std::span<const std::byte> records) {
  const Item& item = items_.at(tensor);
  const MatrixShape shape = item.entry.shape;
  const Format format = format_of(shape.type);
  require(is_quantized(shape.type) && shape.cols > 0 && shape.cols % format.span == 0, "tensor ",
          item.name, " cannot hold codes");
  const auto count = static_cast<int>(std::ssize(codes) / shape.cols);
  require(std::ssize(codes) % shape.cols == 0 && first_row >= 0 &&
              count <= shape.rows - first_row &&
              std::ssize(records) == count * shape.scale_bytes_per_row(),
          "the data for tensor ", item.name, " does not match its shape");

  std::array<float, 2> floats = {};
  for (size_t at = 0; at < records.size(); at += format.record_size) {
    widen(format.float_type, &records[at], std::span(floats).first(format.floats));
    const bool no_number =
        format.scaling == Scaling::kTableExponent && records[at] == std::byte{255};
    require(all_within(floats, std::numeric_limits<float>::max()) && !no_number,
            "a scale is not finite");
  }
  std::vector<std::byte> values(count * shape.value_bytes_per_row());
  for (size_t at = 0; at < codes.size(); at += kGroup) {
    pack_codes(format.bits, &codes[at], &values[at * format.bits / 8]);
  }
  write_planes(tensor, first_row, count, values.data(), records.data());
}

void NativeWriter::write_planes(int tensor, int first, int count, const std::byte* values,
                                const std::byte* scales) {
  Item& item = items_.at(tensor);
  NativeEntry& entry = item.entry;
  const auto rows = static_cast<size_t>(count);
  file_.write(entry.values_offset(first), {values, rows * entry.shape.value_bytes_per_row()});
  file_.write(entry.scales_offset(first), {scales, rows * entry.shape.scale_bytes_per_row()});
  const uint64_t sum = checksum_rows(entry.shape, first, count, values, scales);
  const std::scoped_lock lock(totals_mutex_);
  entry.checksum += sum;
  item.rows_written += count;
}

int NativeWriter::number_of(std::string_view name) const {
  const auto found = std::ranges::find_if(
      items_, [&](const Item& item) { return item.name == name && !item.replaced; });
  require(found != items_.end(), "there is no tensor ", name);
  return static_cast<int>(found - items_.begin());
}

int NativeWriter::retype(int tensor, DType type) {
  Item& old = items_.at(tensor);
  old.replaced = true;
  return add_tensor(old.name, {type, old.entry.shape.rows, old.entry.shape.cols});
}

NativeFile NativeWriter::written() const {
  NativeFile::Entries entries;
  for (const Item& item : items_) entries[item.name] = item.entry;
  return {file_.path(), std::move(entries)};
}

// Entries only move towards the start, so none overwrites one that has yet to move.
void NativeWriter::close_gaps() {
  if (std::erase_if(items_, [](const Item& item) { return item.replaced; }) == 0) return;
  std::vector<std::byte> buffer(kCopyBytes);
  end_ = sizeof(NativeHeader);
  for (Item& item : items_) {
    NativeEntry& entry = item.entry;
    const int64_t offset = next_offset(end_, entry.shape);
    const int64_t bytes = entry.shape.bytes();
    file_.write(end_, std::vector<std::byte>(offset - end_));
    for (int64_t at = 0; offset != entry.offset && at < bytes; at += kCopyBytes) {
      const auto piece = std::span(buffer).first(std::min(kCopyBytes, bytes - at));
      file_.read(entry.offset + at, piece);
      file_.write(offset + at, piece);
    }
    entry.offset = offset;
    end_ = offset + bytes;
  }
  file_.truncate(end_);
}

void NativeWriter::finish() {
  close_gaps();
  ByteWriter directory;
  for (const auto& [name, entry, rows_written, replaced] : items_) {
    require(rows_written == entry.shape.rows, "tensor ", name, " is incomplete");
    directory.put_text(name);
    directory.put(entry.shape.type);
    directory.put<int32_t>(entry.shape.rows);
    directory.put<int32_t>(entry.shape.cols);
    directory.put(entry.offset);
    directory.put(entry.checksum);
  }
  const auto bytes = std::as_bytes(std::span(directory.bytes()));
  const NativeHeader header = {.magic = kNativeMagic,
                               .version = kNativeVersion,
                               .directory_offset = end_,
                               .directory_size = std::ssize(bytes),
                               .directory_checksum = checksum(bytes, 0)};
  file_.write(end_, bytes);
  file_.write(0, std::as_bytes(std::span(&header, 1)));
  file_.sync();
}

}  // namespace kapitsa
