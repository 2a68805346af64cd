// Compiled with ARC. An exception does not drain an autorelease pool, so none is thrown inside one.
#include "backend/metal/driver.h"

#import <Metal/Metal.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <thread>
#include <tuple>
#include <utility>
#include <vector>

#include "backend/metal/metal_backend.h"
#include "base/check.h"

// Residency sets and math modes need the SDK of macOS 15 to build, and that system to run.
#define KAPITSA_SDK_15 (__MAC_OS_X_VERSION_MAX_ALLOWED >= 150000)

namespace kapitsa::metal {
namespace {

// The system is reported to unwire memory that lies idle, and the next pass pays to wire it
// again. So residency is requested anew, for three minutes after the last pass.
constexpr std::chrono::milliseconds kBeat{500};
constexpr int kBeats = 360;

// A model may still be loaded when the program ends, and Metal must then be left alone.
std::atomic<bool> exiting = false;

std::string text_of(NSString* text) {
  const char* characters = [text UTF8String];
  return characters != nullptr ? characters : "";
}

// Without a window server, as over ssh, there may be no default device.
id<MTLDevice> find_device() {
  id<MTLDevice> device = MTLCreateSystemDefaultDevice();
  if (device == nil) device = [MTLCopyAllDevices() firstObject];
  return [device hasUnifiedMemory] ? device : nil;
}

// Each family includes the earlier ones.
bool has_simdgroup_matrices(id<MTLDevice> device) {
  return [device supportsFamily:MTLGPUFamilyApple7];
}

MTLCompileOptions* compile_options() {
  MTLCompileOptions* options = [MTLCompileOptions new];
  // The default follows the SDK that the program was linked with, which under Python is not ours.
  [options setLanguageVersion:MTLLanguageVersion3_1];
#if KAPITSA_SDK_15
  if (@available(macOS 15.0, *)) {
    if ([options respondsToSelector:@selector(setMathMode:)]) {
      [options setMathMode:MTLMathModeSafe];
      [options setMathFloatingPointFunctions:MTLMathFloatingPointFunctionsPrecise];
      return options;
    }
  }
#endif
#pragma clang diagnostic push
#pragma clang diagnostic ignored "-Wdeprecated-declarations"
  [options setFastMathEnabled:NO];
#pragma clang diagnostic pop
  return options;
}

// On one line. Metal may fail without giving an error.
std::string message_of(NSError* error) {
  std::string message = text_of([error localizedDescription]);
  std::ranges::replace(message, '\n', ' ');
  return message.empty() ? "Metal gave no reason" : message;
}

// A virtual machine may refuse, and then each command buffer wires what it uses.
id make_residency_set([[maybe_unused]] id<MTLDevice> device) {
#if KAPITSA_SDK_15
  if (@available(macOS 15.0, *)) {
    if ([device respondsToSelector:@selector(newResidencySetWithDescriptor:error:)]) {
      return [device newResidencySetWithDescriptor:[MTLResidencySetDescriptor new] error:nullptr];
    }
  }
#endif
  return nil;
}

enum class Change : uint8_t { kAdd, kRemove, kRequest, kRenew };

void change_residency([[maybe_unused]] id residency, [[maybe_unused]] Change change,
                      [[maybe_unused]] id<MTLBuffer> buffer) {
#if KAPITSA_SDK_15
  if (@available(macOS 15.0, *)) {
    @autoreleasepool {
      id<MTLResidencySet> set = residency;
      if (change == Change::kAdd) [set addAllocation:buffer];
      if (change == Change::kRemove) [set removeAllocation:buffer];
      // Additions are committed together, but a removal must give its memory back at once.
      if (change == Change::kRemove || change == Change::kRequest) [set commit];
      if (change == Change::kRequest || change == Change::kRenew) [set requestResidency];
    }
  }
#endif
}

// Keeps buffers wired. Without a residency set it does nothing.
class Residency {
 public:
  explicit Residency(id set) : set_(set), owner_(::getpid()) {
    if (set_ != nil) heartbeat_ = std::make_unique<std::thread>(&Residency::keep_resident, this);
  }

  ~Residency() {
    if (::getpid() != owner_) std::ignore = heartbeat_.release();  // a fork has no such thread
    if (!heartbeat_) return;
    {
      const std::scoped_lock lock(mutex_);
      closing_ = true;
    }
    wake_.notify_one();
    heartbeat_->join();
  }

  void attach([[maybe_unused]] id<MTLCommandQueue> queue) const {
#if KAPITSA_SDK_15
    if (@available(macOS 15.0, *)) {
      id<MTLResidencySet> set = set_;
      if (set != nil) [queue addResidencySet:set];
    }
#endif
  }

  void add(id<MTLBuffer> buffer) {
    const std::scoped_lock lock(mutex_);
    change_residency(set_, Change::kAdd, buffer);
    changed_ = true;
  }

  void remove(id<MTLBuffer> buffer) {
    const std::scoped_lock lock(mutex_);
    change_residency(set_, Change::kRemove, buffer);
  }

  // Wires what was added since the last call, and keeps all wired for some minutes.
  void request() {
    const std::scoped_lock lock(mutex_);
    if (std::exchange(beats_left_, kBeats) == 0) wake_.notify_one();
    if (std::exchange(changed_, false)) change_residency(set_, Change::kRequest, nil);
  }

 private:
  void keep_resident() {
    [[maybe_unused]] static const int registered = std::atexit([] { exiting = true; });
    std::unique_lock lock(mutex_);
    while (true) {
      wake_.wait(lock, [this] { return closing_ || beats_left_ > 0; });
      if (wake_.wait_for(lock, kBeat, [this] { return closing_; }) || exiting) return;
      --beats_left_;
      change_residency(set_, Change::kRenew, nil);
    }
  }

  id set_;  // an MTLResidencySet, or nil
  std::mutex mutex_;
  bool changed_ = false;
  int beats_left_ = 0;
  bool closing_ = false;
  std::condition_variable wake_;
  int owner_;  // the process that has the thread
  std::unique_ptr<std::thread> heartbeat_;
};

}  // namespace

struct Library {
  id<MTLLibrary> library;
};

struct Kernel {
  id<MTLComputePipelineState> pipeline;
};

struct BufferObject {
  BufferObject(id<MTLBuffer> made, Residency* owner) : buffer(made), residency(owner) {
    residency->add(buffer);
  }
  ~BufferObject() { residency->remove(buffer); }

  id<MTLBuffer> buffer;
  Residency* residency;
};

struct Driver::State {
  // Inside a pool, since ARC autoreleases an object that hands out a pointer to its inside.
  Memory adopt(id<MTLBuffer> buffer) const {
    if (buffer == nil) return {};
    Memory memory;
    memory.object = std::make_shared<BufferObject>(buffer, residency.get());
    memory.host = static_cast<std::byte*>([buffer contents]);
    memory.address = [buffer gpuAddress];
    return memory;
  }

  id<MTLDevice> device;
  std::unique_ptr<Residency> residency;
};

Gpu find_gpu() {
  @autoreleasepool {
    id<MTLDevice> device = find_device();
    if (device == nil) return Gpu::kNone;
    return has_simdgroup_matrices(device) ? Gpu::kPresent : Gpu::kUnsupported;
  }
}

Driver::Driver() : state_(std::make_unique<State>()) {
  bool supported = false;
  id set = nil;
  @autoreleasepool {
    state_->device = find_device();
    supported = has_simdgroup_matrices(state_->device);
    if (supported) set = make_residency_set(state_->device);
  }
  require(state_->device != nil, "this machine has no Apple GPU");
  require(supported, "the GPU '", name(),
          "' lacks simdgroup matrices, which came with the family Apple7 (M1)");
  state_->residency = std::make_unique<Residency>(set);
}

Driver::~Driver() = default;

std::string Driver::name() const {
  @autoreleasepool {
    return text_of([state_->device name]);
  }
}

size_t Driver::memory_share() const { return [state_->device recommendedMaxWorkingSetSize]; }
size_t Driver::longest_buffer() const { return [state_->device maxBufferLength]; }

std::shared_ptr<Library> Driver::compile(const Shader& shader, std::string& problem) {
  const std::string source = shader.source();
  auto made = std::make_shared<Library>();
  @autoreleasepool {
    NSError* error = nil;
    made->library =
        [state_->device newLibraryWithSource:[NSString stringWithUTF8String:source.c_str()]
                                     options:compile_options()
                                       error:&error];
    if (made->library != nil) return made;
    problem = message_of(error);
    return nullptr;
  }
}

std::shared_ptr<Kernel> Driver::build(const Library& library, const char* name,
                                      std::string& problem) {
  auto made = std::make_shared<Kernel>();
  @autoreleasepool {
    NSError* error = nil;
    id<MTLFunction> function =
        [library.library newFunctionWithName:[NSString stringWithUTF8String:name]];
    if (function != nil) {
      made->pipeline = [state_->device newComputePipelineStateWithFunction:function error:&error];
    }
    if (made->pipeline == nil) {
      problem = message_of(error);
      return nullptr;
    }
  }
  // Metal may skip a dispatch that is too large, without a word.
  if ([made->pipeline threadExecutionWidth] != shader::kLanes ||
      [made->pipeline maxTotalThreadsPerThreadgroup] < shader::kMostSimdgroups * shader::kLanes) {
    problem = "this GPU cannot run it with 8 simdgroups of 32 threads";
    return nullptr;
  }
  return made;
}

Memory Driver::allocate(size_t bytes) {
  @autoreleasepool {
    return state_->adopt([state_->device newBufferWithLength:bytes
                                                     options:MTLResourceStorageModeShared]);
  }
}

Memory Driver::share(const Mapping& mapping) {
  @autoreleasepool {
    return state_->adopt([state_->device newBufferWithBytesNoCopy:mapping.pages.get()
                                                           length:mapping.size
                                                          options:MTLResourceStorageModeShared
                                                      deallocator:nil]);
  }
}

struct Queue::State {
  Residency* residency = nullptr;
  id<MTLCommandQueue> queue;
  id<MTLCommandBuffer> commands;
  id<MTLComputeCommandEncoder> encoder;  // concurrent
  std::vector<id<MTLCommandBuffer>> committed;
};

Queue::Queue(Driver& driver) : state_(std::make_unique<State>()) {
  state_->residency = driver.state_->residency.get();
  @autoreleasepool {
    state_->queue = [driver.state_->device newCommandQueue];
    state_->residency->attach(state_->queue);
  }
  require(state_->queue != nil, "Metal cannot make a command queue");
}

Queue::~Queue() = default;

bool Queue::open() {
  @autoreleasepool {
    state_->commands = [state_->queue commandBuffer];
    state_->encoder =
        [state_->commands computeCommandEncoderWithDispatchType:MTLDispatchTypeConcurrent];
  }
  return state_->encoder != nil;
}

// Besides making a buffer resident, this orders the command buffers that share it.
void Queue::declare(const BufferObject& buffer, bool writable) {
  const MTLResourceUsage usage =
      writable ? MTLResourceUsageRead | MTLResourceUsageWrite : MTLResourceUsageRead;
  @autoreleasepool {
    [state_->encoder useResource:buffer.buffer usage:usage];
  }
}

void Queue::dispatch(const Kernel& kernel, std::span<const std::byte> arguments, Grid grid) {
  @autoreleasepool {
    [state_->encoder setComputePipelineState:kernel.pipeline];
    [state_->encoder setBytes:arguments.data() length:arguments.size() atIndex:0];
    [state_->encoder dispatchThreadgroups:MTLSizeMake(grid.x, grid.y, grid.z)
                    threadsPerThreadgroup:MTLSizeMake(grid.simdgroups * shader::kLanes, 1, 1)];
  }
}

void Queue::barrier() {
  @autoreleasepool {
    [state_->encoder memoryBarrierWithScope:MTLBarrierScopeBuffers];
  }
}

void Queue::commit() {
  state_->residency->request();
  state_->committed.push_back(state_->commands);
  @autoreleasepool {
    [state_->encoder endEncoding];
    [state_->commands commit];
    state_->encoder = nil;
    state_->commands = nil;
  }
}

Queue::Outcome Queue::wait() {
  Outcome outcome;
  @autoreleasepool {
    if (!state_->committed.empty()) [state_->committed.back() waitUntilCompleted];
    for (id<MTLCommandBuffer> commands : state_->committed) {
      // Those that share no buffer with the last may complete after it.
      if ([commands status] < MTLCommandBufferStatusCompleted) [commands waitUntilCompleted];
      outcome.gpu_ms += 1e3 * ([commands GPUEndTime] - [commands GPUStartTime]);
      if ([commands status] != MTLCommandBufferStatusCompleted && outcome.failure.empty()) {
        outcome.failure = message_of([commands error]);
      }
    }
    state_->committed.clear();
  }
  return outcome;
}

}  // namespace kapitsa::metal
