#include "backend/metal/crossover.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <map>
#include <mutex>

#include "backend/metal/probe.h"
#include "backend/metal/products.h"

namespace kapitsa::metal {
namespace {

using shader::kMostThinRows;

constexpr int kTimings = 3;
constexpr double kLongEnoughMs = 1;  // to tell a kernel's time from that of starting it
constexpr int64_t kMostBytes = int64_t{64} << 20;

void multiply(Stream& stream, const MetalMatrix& matrix, Rows in, Rows out) {
  project(stream, in, std::array{Projection{&matrix, nullptr, out}});
  stream.finish();
}

bool has_the_tiles_bits(Stream& stream, Probe& probe, DType type) {
  const MatrixShape shape = {type, shader::kPanel, 650};
  const std::vector<std::byte> bytes = probe.weight_bytes(shape);
  const Buffer memory = stream.allocate(bytes.size());
  std::ranges::copy(bytes, memory.get());
  const Rows in = probe.rows(kMostThinRows, shape.cols);
  const std::array out = {probe.zeros(in.count, shape.rows), probe.zeros(in.count, shape.rows)};
  multiply(stream, {shape, 1, memory, 0}, in, out[0]);
  multiply(stream, {shape, 1, memory, kMostThinRows}, in, out[1]);
  return std::memcmp(out[0].data, out[1].data, values_of(out[0]).size_bytes()) == 0;
}

struct Times {
  double tile_ms = std::numeric_limits<double>::infinity();
  double scalar_ms = tile_ms;
};

// The forms take turns, so that a GPU which is still speeding up favours neither.
Times best_times(Stream& stream, MatrixShape shape, int rows) {
  const Buffer weights = stream.allocate(shape.bytes());
  const Buffer memory = stream.allocate(sizeof(float) * rows * (shape.cols + shape.rows));
  const Rows in = {reinterpret_cast<float*>(memory.get()), rows, shape.cols};
  const auto time = [&](int thin) {
    const double before = stream.gpu_ms();
    multiply(stream, {shape, 1, weights, thin}, in, {row_of(in, rows), rows, shape.rows});
    return stream.gpu_ms() - before;
  };
  Times best;
  for (int timing = 0; timing < kTimings; ++timing) {
    best.tile_ms = std::min(best.tile_ms, time(0));
    best.scalar_ms = std::min(best.scalar_ms, time(rows));
  }
  return best;
}

int measure(Backend& gpu, DType type) {
  Stream stream(Device::open(), {.scratch_bytes = 1});
  Probe probe(gpu);
  if (!has_the_tiles_bits(stream, probe, type)) return 0;

  MatrixShape shape = {type, shader::kPanel, 512};
  const int64_t room = std::min<int64_t>(kMostBytes, stream.device().memory_share() / 64);
  Times times = best_times(stream, shape, 1);
  while (times.tile_ms < kLongEnoughMs && 4 * shape.bytes() <= room) {
    (shape.cols < 8192 ? shape.cols : shape.rows) *= 4;
    times = best_times(stream, shape, 1);
  }
  int rows = 0;
  while (times.scalar_ms < times.tile_ms && ++rows < kMostThinRows) {
    times = best_times(stream, shape, rows + 1);
  }
  return rows;
}

}  // namespace

int thin_rows(Backend& gpu, DType type) {
  static std::mutex mutex;
  static std::map<DType, int> known;
  const std::scoped_lock lock(mutex);
  const DType kernels = kernel_type(type);
  if (!known.contains(kernels)) known.emplace(kernels, measure(gpu, type));
  return known.at(kernels);
}

}  // namespace kapitsa::metal
