#include "model/calibration/rounder.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/codes.h"
#include "base/half.h"
#include "model/native_format.h"
#include "model/quantize.h"

namespace kapitsa::calibration {
namespace {

using cpu::kRoundedGroup;
using cpu::kStrip;

constexpr int kSampledStrips = 8;
constexpr int kPlainBlock = 512;  // columns at once, without feedback

// Calls use(row, weights) for each of at most a strip's rows, counted from `first`.
template <typename Use>
void for_each_original_row(const Original& original, int first, int count, Use use) {
  const int64_t row_bytes = original.shape.value_bytes_per_row();
  std::vector<std::byte> bytes(count * row_bytes);
  original.read(first, count, bytes.data());
  std::vector<float> weights(original.shape.cols);
  try {
    for (int row = 0; row < count; ++row) {
      read_weights(original.shape.type, &bytes[row * row_bytes], first + row, true, weights);
      use(row, std::span(weights));
    }
  } catch (const Error& error) {
    fail("cannot convert tensor ", original.label, ": ", error.what());
  }
}

// A strip's codes and scales for some columns, as the kernel gives them, into the canonical layout.
void pack_strip(MatrixShape shape, const cpu::RoundingTask& task, int first_column,
                std::byte* values, std::byte* scales) {
  for (int at = 0; at < task.columns; at += kGroup) {
    for (int row = 0; row < shape.rows; ++row) {
      std::array<uint8_t, kGroup> codes = {};
      for (int i = 0; i < kGroup; ++i) codes[i] = task.codes[(at + i) * kStrip + row];
      pack_codes(task.bits, codes.data(),
                 values + row * shape.value_bytes_per_row() + (first_column + at) * task.bits / 8);
      if (at % kRoundedGroup != 0) continue;
      const uint16_t scale = float_to_half(task.scales[at / kRoundedGroup * kStrip + row]);
      std::memcpy(scales + row * shape.scale_bytes_per_row() +
                      (first_column + at) / kRoundedGroup * sizeof scale,
                  &scale, sizeof scale);
    }
  }
}

}  // namespace

void add_column_squares(const Original& original, std::span<float> squares) {
  const int rows = original.shape.rows;
  const int step = std::max(kStrip, rows / kSampledStrips);
  const float share = 1 / static_cast<float>(std::min(rows, kSampledStrips * kStrip));
  for (int first = 0; first < rows; first += step) {
    for_each_original_row(original, first, std::min(kStrip, rows - first), [&](int, auto weights) {
      for (size_t i = 0; i < weights.size(); ++i) squares[i] += share * weights[i] * weights[i];
    });
  }
}

void Rounder::operator()(int first, int count, std::byte* values, std::byte* scales) const {
  const int columns = original->shape.cols;
  const int block = rotation_block(columns);
  std::vector<float> inverses(columns);  // a Hadamard matrix times itself is `block`
  std::ranges::transform(factors, inverses.begin(),
                         [&](float factor) { return 1 / (factor * static_cast<float>(block)); });
  const int stride = columns + cpu::kLanes;  // so that a column does not fall into one cache set
  std::vector<float> rotated(static_cast<size_t>(std::min(kStrip, count)) * stride);
  std::vector<float> weights;
  std::vector<float> found_scales;
  std::vector<uint8_t> codes;

  for (int done = 0; done < count; done += kStrip) {
    const MatrixShape strip = {type, std::min(kStrip, count - done), columns};
    for_each_original_row(*original, first + done, strip.rows, [&](int row, std::span<float> from) {
      kernels->rotate(from.data(), columns, {inverses.data(), block}, &rotated[row * stride]);
      require(all_within({&rotated[row * stride], from.size()}, kHalfMax), "row ",
              first + done + row, " holds a value that is too large to quantise");
    });
    const auto round = [&](int start, int size, const float* shares, const float* costs) {
      weights.assign(static_cast<size_t>(size) * kStrip, 0);
      codes.resize(weights.size());
      found_scales.resize(weights.size() / kRoundedGroup);
      for (int at = 0; at < size; at += cpu::kLanes) {
        for (int row = 0; row < strip.rows; ++row) {
          for (int i = at; i < at + cpu::kLanes; ++i)
            weights[i * kStrip + row] = rotated[row * stride + start + i];
        }
      }
      const cpu::RoundingTask task = {
          dtype_bits(type), size, shares, costs, weights.data(), codes.data(), found_scales.data()};
      kernels->round_strip(task);
      pack_strip(strip, task, start, values + done * strip.value_bytes_per_row(),
                 scales + done * strip.scale_bytes_per_row());
    };
    for (const Feedback& each : feedback)
      round(each.first, each.columns, each.shares.data(), each.costs.data());
    for (int start = 0; feedback.empty() && start < columns; start += kPlainBlock) {
      round(start, std::min(kPlainBlock, columns - start), nullptr, nullptr);
    }
  }
}

}  // namespace kapitsa::calibration
