#include "backend/metal/stream.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "backend/metal/objects.h"
#include "base/check.h"
#include "base/clock.h"

namespace kapitsa::metal {
namespace {

// The GPU starts on a pass while the host is still recording the rest of it.
constexpr int kDispatchesPerCommit = 128;
constexpr size_t kStagingBytes = size_t{1} << 20;
constexpr int kAlignment = 64;
// Starting the GPU and waking the host are part of a round's cost, and are nobody else's doing.
constexpr double kHandoverMs = 0.5;

std::atomic<uint64_t> encoders_opened = 0;

}  // namespace

struct Stream::Objects {
  id<MTLCommandQueue> queue;
  id<MTLCommandBuffer> commands;
  id<MTLComputeCommandEncoder> encoder;  // serial, so each dispatch sees the last one's results
  std::vector<id<MTLCommandBuffer>> committed;
};

Stream::Stream(std::shared_ptr<Device> device, Limits limits)
    : device_(std::move(device)),
      limits_(limits),
      objects_(std::make_unique<Objects>()),
      staging_{device_->allocate(kStagingBytes), kStagingBytes},
      scratch_{device_->allocate(limits.scratch_bytes), limits.scratch_bytes} {
  @autoreleasepool {
    objects_->queue = [device_->objects().device newCommandQueue];
#if KAPITSA_SDK_15
    if (@available(macOS 15.0, *)) {
      id<MTLResidencySet> residency = device_->objects().residency;
      if (residency != nil) [objects_->queue addResidencySet:residency];
    }
#endif
  }
  require(objects_->queue != nil, "Metal cannot make a command queue");
}

Stream::~Stream() { drain(); }

void Stream::begin() {
  named_.clear();
  scratch_.used = 0;
}

Allocation& Stream::name(const void* start, size_t bytes) {
  Allocation* allocation = device_->find(start, bytes);
  require(allocation != nullptr, "an operation was given memory that is not in a Metal buffer");
  name(*allocation);
  return *allocation;
}

uint64_t Stream::address_of(const void* start, size_t bytes) {
  if (start == nullptr || bytes == 0) return 0;
  const Allocation& allocation = name(start, bytes);
  return allocation.address + (static_cast<const std::byte*>(start) - allocation.host);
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
  @autoreleasepool {
    objects_->commands = [objects_->queue commandBuffer];
    objects_->encoder = [objects_->commands computeCommandEncoder];
  }
  encoder_number_ = ++encoders_opened;
  if (objects_->encoder != nil) return;
  failure_ = "Metal cannot make a command buffer";
  finish();
}

// Besides making a buffer resident, this orders the command buffers that share it.
void Stream::declare_named() {
  for (Allocation* allocation : named_) {
    if (allocation->declared_to.load(std::memory_order_relaxed) == encoder_number_) continue;
    hold(*allocation);
    allocation->declared_to.store(encoder_number_, std::memory_order_relaxed);
    const MTLResourceUsage usage = allocation->file_pages
                                       ? MTLResourceUsageRead
                                       : MTLResourceUsageRead | MTLResourceUsageWrite;
    [objects_->encoder useResource:allocation->object->buffer usage:usage];
  }
}

void Stream::encode(std::string_view kernel, std::span<const std::byte> arguments, Grid grid,
                    int64_t work) {
  check_health();
  if (grid.x * grid.y * grid.z == 0) return;
  const auto& pipelines = device_->objects().pipelines;
  const auto pipeline = pipelines.find(kernel);
  require(pipeline != pipelines.end(), "there is no Metal kernel ", kernel);

  if (dispatches_ == kDispatchesPerCommit || work_ + work > limits_.work) commit();
  if (objects_->encoder == nil) open_encoder();
  @autoreleasepool {
    declare_named();
    [objects_->encoder setComputePipelineState:pipeline->second];
    [objects_->encoder setBytes:arguments.data() length:arguments.size() atIndex:0];
    [objects_->encoder dispatchThreadgroups:MTLSizeMake(grid.x, grid.y, grid.z)
                      threadsPerThreadgroup:MTLSizeMake(grid.simdgroups * shader::kLanes, 1, 1)];
  }
  dispatches_ += 1;
  work_ += work;
}

void Stream::commit() {
  if (objects_->encoder == nil) return;
  device_->update_residency();
  objects_->committed.push_back(objects_->commands);
  @autoreleasepool {
    [objects_->encoder endEncoding];
    [objects_->commands commit];
    objects_->encoder = nil;
    objects_->commands = nil;
  }
  dispatches_ = 0;
  work_ = 0;
}

void Stream::drain() {
  commit();
  const double started = steady_ms();
  double own_ms = kHandoverMs;
  @autoreleasepool {
    if (!objects_->committed.empty()) [objects_->committed.back() waitUntilCompleted];
    for (id<MTLCommandBuffer> commands : objects_->committed) {
      // Those that share no buffer with the last may complete after it.
      if ([commands status] < MTLCommandBufferStatusCompleted) [commands waitUntilCompleted];
      own_ms += 1e3 * ([commands GPUEndTime] - [commands GPUStartTime]);
      if ([commands status] != MTLCommandBufferStatusCompleted && failure_.empty()) {
        failure_ = message_of([commands error]);
      }
    }
    objects_->committed.clear();
  }
  failed_ = !failure_.empty();
  queued_ms_ += std::max(0.0, steady_ms() - started - own_ms);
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
