#include "backend/metal/stream.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "base/check.h"
#include "base/clock.h"

namespace kapitsa::metal {
namespace {

// The GPU starts on a pass while the host is still recording the rest of it.
constexpr int kFirstDispatches = 16;
constexpr int kDispatchesPerCommit = 128;
constexpr std::string_view kRowKernel = "row_steps";
constexpr size_t kStagingBytes = size_t{1} << 20;
constexpr int kAlignment = 64;
// Starting the GPU and waking the host are part of a round's cost, and are nobody else's doing.
constexpr double kHandoverMs = 0.5;

std::atomic<uint64_t> encoders_opened = 0;

}  // namespace

Stream::Stream(std::shared_ptr<Device> device, Limits limits)
    : device_(std::move(device)),
      limits_(limits),
      queue_(device_->driver()),
      staging_{device_->allocate(kStagingBytes), kStagingBytes},
      scratch_{device_->allocate(limits.scratch_bytes), limits.scratch_bytes} {}

Stream::~Stream() { drain(); }

void Stream::begin() {
  named_.clear();
  scratch_.used = 0;
}

Allocation& Stream::holder_of(const void* start, size_t bytes) const {
  Allocation* allocation = device_->find(start, bytes);
  require(allocation != nullptr, "an operation was given memory that is not in a Metal buffer");
  return *allocation;
}

uint64_t Stream::address_of(const void* start, size_t bytes, bool written) {
  if (start == nullptr || bytes == 0) return 0;
  Allocation& allocation = holder_of(start, bytes);
  const auto* first = static_cast<const std::byte*>(start);
  named_.push_back({&allocation, first, first + bytes, written});
  return allocation.address + (first - allocation.host);
}

Buffer Stream::allocate(size_t bytes) {
  try {
    return device_->allocate(bytes);
  } catch (const Error&) {
    drain();
    throw;
  }
}

// An arena that is outgrown is replaced by one that holds all of this demand the next time.
std::byte* Stream::take(Arena& arena, size_t bytes) {
  const size_t start = round_up(static_cast<int64_t>(arena.used), kAlignment);
  if (start + bytes > arena.size) {
    const size_t size = std::bit_ceil(start + bytes);
    held_.push_back(arena.memory);
    arena.memory = allocate(size);
    arena.size = size;
  }
  arena.used = start + bytes;
  return arena.memory.get() + start;
}

void Stream::open_encoder() {
  if (queue_.open()) {
    encoder_number_ = ++encoders_opened;
    return;
  }
  failure_ = "Metal cannot make a command buffer";
  finish();
}

void Stream::declare_named() {
  for (const Access& access : named_) {
    Allocation* allocation = access.allocation;
    if (allocation->declared_to.load(std::memory_order_relaxed) == encoder_number_) continue;
    hold(*allocation);
    allocation->declared_to.store(encoder_number_, std::memory_order_relaxed);
    queue_.declare(*allocation->object, /*writable=*/!allocation->file_pages);
  }
}

bool Stream::conflicts_with(const Dispatch& dispatch, bool except_same_rows) const {
  return std::ranges::any_of(named_, [&](const Access& own) {
    return std::ranges::any_of(dispatch.accesses, [&](const Access& other) {
      if (except_same_rows && own.start == other.start && own.end == other.end) return false;
      return (own.written || other.written) && own.start < other.end && other.start < own.end;
    });
  });
}

size_t Stream::first_free_wave() const {
  const auto conflicts = [this](const Dispatch& other) { return conflicts_with(other); };
  size_t index = waves_.size();
  while (index > 0 && std::ranges::none_of(waves_[index - 1], conflicts)) --index;
  return index;
}

// The step must wait for nothing else in that dispatch's wave.
Stream::Dispatch* Stream::row_steps_to_join(int rows) {
  const size_t free = first_free_wave();
  if (free == 0) return nullptr;
  Dispatch* found = nullptr;
  for (Dispatch& other : waves_[free - 1]) {
    if (!conflicts_with(other)) continue;
    if (found != nullptr || !other.row_steps || other.grid.y != rows ||
        conflicts_with(other, /*except_same_rows=*/true)) {
      return nullptr;
    }
    found = &other;
  }
  return found;
}

void Stream::add_row_step(const shader::RowStep& step) {
  check_health();
  shader::RowArguments arguments = {};
  if (Dispatch* earlier = row_steps_to_join(step.out.count)) {
    std::memcpy(&arguments, earlier->arguments.data(), sizeof arguments);
    if (arguments.count < shader::kMostRowSteps) {
      arguments.steps[arguments.count++] = step;
      std::memcpy(earlier->arguments.data(), &arguments, sizeof arguments);
      earlier->accesses.insert(earlier->accesses.end(), named_.begin(), named_.end());
      declare_named();
      return;
    }
  }
  dispatch(kRowKernel, shader::RowArguments{{step}, 1}, {1, step.out.count});
}

// A cut parts dispatches that could have run together, except after a norm, which all wait for.
bool Stream::due_for_commit() const {
  const int usual = committed_ ? kDispatchesPerCommit : kFirstDispatches;
  return dispatches_ >= 2 * usual ||
         (dispatches_ >= usual && waves_.back().size() == 1 && waves_.back()[0].row_steps &&
          first_free_wave() == waves_.size());
}

void Stream::encode(std::string_view kernel, std::span<const std::byte> arguments, Grid grid,
                    int64_t work) {
  check_health();
  if (grid.x * grid.y * grid.z == 0) return;
  const Kernel* built = nullptr;
  try {
    built = &device_->kernel(kernel);
  } catch (const Error&) {
    drain();
    throw;
  }

  if (due_for_commit() || work_ + work > limits_.work) commit();
  if (encoder_number_ == 0) open_encoder();
  declare_named();
  const size_t index = first_free_wave();
  Wave& wave = index < waves_.size() ? waves_[index] : waves_.emplace_back();
  wave.push_back({built, {arguments.begin(), arguments.end()}, grid, named_, kernel == kRowKernel});
  dispatches_ += 1;
  work_ += work;
}

void Stream::commit() {
  if (encoder_number_ == 0) return;
  for (const Wave& wave : waves_) {
    if (&wave != waves_.data()) queue_.barrier();
    for (const Dispatch& each : wave) queue_.dispatch(*each.kernel, each.arguments, each.grid);
  }
  queue_.commit();
  encoder_number_ = 0;
  committed_ = true;
  waves_.clear();
  dispatches_ = 0;
  work_ = 0;
}

void Stream::drain() {
  commit();
  const double started = steady_ms();
  const auto [own_ms, failure] = queue_.wait();
  committed_ = false;
  if (failure_.empty()) failure_ = failure;
  failed_ = !failure_.empty();
  queued_ms_ += std::max(0.0, steady_ms() - started - own_ms - kHandoverMs);
  gpu_ms_ += own_ms;
  waits_ += 1;
  named_.clear();
  held_.clear();
  staging_.used = 0;
}

void Stream::finish() {
  drain();
  check_health();
}

void Stream::check_health() const {
  require(failure_.empty(), "the GPU failed, and the model must be loaded again: ", failure_);
}

}  // namespace kapitsa::metal
