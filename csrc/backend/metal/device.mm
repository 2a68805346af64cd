#include "backend/metal/device.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <tuple>
#include <utility>

#include "backend/metal/metal_backend.h"
#include "backend/metal/objects.h"
#include "backend/metal/shaders.h"
#include "base/check.h"
#include "metal/arguments.h"

namespace kapitsa::metal {
namespace {

constexpr double kMegabyte = 1e6;
// Weights must leave this much of the GPU's share, or an eighth if that is less, for activations
// and caches. Otherwise a model could load and then fail its first pass.
constexpr size_t kSpareBytes = size_t{1} << 30;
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

// These two return what went wrong, if anything.
std::string add_library(DeviceObjects& objects, const Shader& shader) {
  @autoreleasepool {
    NSError* error = nil;
    id<MTLLibrary> library =
        [objects.device newLibraryWithSource:[NSString stringWithUTF8String:shader.source]
                                     options:compile_options()
                                       error:&error];
    if (library == nil) return std::string(shader.file) + ": " + message_of(error);

    NSArray<NSString*>* names = [library functionNames];
    for (NSUInteger index = 0; index < [names count]; ++index) {
      NSString* name = [names objectAtIndex:index];
      objects.kernels[text_of(name)].library = library;
    }
    return {};
  }
}

std::string build_pipeline(id<MTLDevice> device, const std::string& name, Kernel& kernel) {
  @autoreleasepool {
    NSError* error = nil;
    id<MTLFunction> function =
        [kernel.library newFunctionWithName:[NSString stringWithUTF8String:name.c_str()]];
    if (function == nil) return message_of(nil);
    id<MTLComputePipelineState> pipeline = [device newComputePipelineStateWithFunction:function
                                                                                 error:&error];
    if (pipeline == nil) return message_of(error);
    // Metal may skip a dispatch that is too large, without a word.
    if ([pipeline threadExecutionWidth] != shader::kLanes ||
        [pipeline maxTotalThreadsPerThreadgroup] < shader::kMostSimdgroups * shader::kLanes) {
      return "this GPU cannot run it with 8 simdgroups of 32 threads";
    }
    kernel.pipeline = pipeline;
    return {};
  }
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

enum class Residency : uint8_t { kAdd, kRemove, kRequest, kRenew };

void change_residency([[maybe_unused]] id residency, [[maybe_unused]] Residency change,
                      [[maybe_unused]] id<MTLBuffer> buffer) {
#if KAPITSA_SDK_15
  if (@available(macOS 15.0, *)) {
    @autoreleasepool {
      id<MTLResidencySet> set = residency;
      if (change == Residency::kAdd) [set addAllocation:buffer];
      if (change == Residency::kRemove) [set removeAllocation:buffer];
      // Additions are committed together, but a removal must give its memory back at once.
      if (change == Residency::kRemove || change == Residency::kRequest) [set commit];
      if (change == Residency::kRequest || change == Residency::kRenew) [set requestResidency];
    }
  }
#endif
}

}  // namespace

std::string message_of(NSError* error) {
  std::string message = text_of([error localizedDescription]);
  std::ranges::replace(message, '\n', ' ');
  return message.empty() ? "Metal gave no reason" : message;
}

bool present() {
  @autoreleasepool {
    return find_device() != nil;
  }
}

Allocation::Allocation() : object(std::make_unique<BufferObject>()) {}

Allocation::~Allocation() {
  if (device) device->forget(*this);
}

std::shared_ptr<Device> Device::open() {
  static std::mutex mutex;
  static std::weak_ptr<Device> shared;
  const std::scoped_lock lock(mutex);
  std::shared_ptr<Device> device = shared.lock();
  if (!device) shared = device = std::make_shared<Device>();
  return device;
}

Device::Device() : objects_(std::make_unique<DeviceObjects>()), owner_(::getpid()) {
  @autoreleasepool {
    objects_->device = find_device();
    name_ = text_of([objects_->device name]);
    objects_->residency = make_residency_set(objects_->device);
  }
  require(objects_->device != nil, "this machine has no Apple GPU");
  for (const Shader& shader : shaders()) {
    const std::string problem = add_library(*objects_, shader);
    require(problem.empty(), "Metal cannot compile ", problem);
  }
  if (objects_->residency == nil) return;
  heartbeat_ = std::make_unique<std::thread>(&Device::keep_resident, this);
}

Device::~Device() {
  if (::getpid() != owner_) std::ignore = heartbeat_.release();  // a fork has no such thread
  if (!heartbeat_) return;
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  wake_.notify_one();
  heartbeat_->join();
}

void Device::keep_resident() {
  [[maybe_unused]] static const int registered = std::atexit([] { exiting = true; });
  std::unique_lock lock(mutex_);
  while (true) {
    wake_.wait(lock, [this] { return closing_ || beats_left_ > 0; });
    if (wake_.wait_for(lock, kBeat, [this] { return closing_; }) || exiting) return;
    --beats_left_;
    change_residency(objects_->residency, Residency::kRenew, nil);
  }
}

const Kernel& Device::kernel(std::string_view name) {
  const std::scoped_lock lock(mutex_);
  const auto found = objects_->kernels.find(name);
  require(found != objects_->kernels.end(), "there is no Metal kernel ", name);
  if (found->second.pipeline == nil) {
    const std::string problem = build_pipeline(objects_->device, found->first, found->second);
    if (!problem.empty()) throw Unbuilt("Metal cannot compile " + found->first + ": " + problem);
  }
  return found->second;
}

size_t Device::memory_share() const { return [objects_->device recommendedMaxWorkingSetSize]; }

void Device::check_room(size_t bytes, bool weights) const {
  const auto megabytes = [](size_t count) { return static_cast<double>(count) / kMegabyte; };
  const size_t longest = [objects_->device maxBufferLength];
  require_fit(bytes <= longest, "a tensor of ", megabytes(bytes), " MB exceeds the ",
              megabytes(longest), " MB of a Metal buffer; use fewer bits, or device 'cpu'");
  const size_t most = memory_share();
  const size_t spare = weights ? std::min(kSpareBytes, most / 8) : 0;
  const std::scoped_lock lock(mutex_);
  require_fit(allocated_ + bytes + spare <= most, "out of memory: the GPU may use ",
              megabytes(most),
              " MB, and needs more; use fewer bits or device 'cpu', or raise iogpu.wired_limit_mb");
}

Buffer Device::allocate(size_t bytes) {
  auto allocation = std::make_shared<Allocation>();
  allocation->size = std::max<size_t>(bytes, 1);  // Metal has no empty buffer
  check_room(allocation->size, /*weights=*/false);
  @autoreleasepool {
    allocation->object->buffer =
        [objects_->device newBufferWithLength:allocation->size
                                      options:MTLResourceStorageModeShared];
  }
  return adopt(allocation, 0);
}

// A buffer for each matrix stays far below maxBufferLength, where one for the file might not.
Buffer Device::share(const Mapping& mapping) {
  auto allocation = std::make_shared<Allocation>();
  allocation->size = mapping.size;
  allocation->file_pages = mapping.pages;
  check_room(mapping.size, /*weights=*/true);
  @autoreleasepool {
    allocation->object->buffer =
        [objects_->device newBufferWithBytesNoCopy:mapping.pages.get()
                                            length:mapping.size
                                           options:MTLResourceStorageModeShared
                                       deallocator:nil];
  }
  return adopt(allocation, mapping.offset);
}

Buffer Device::adopt(const std::shared_ptr<Allocation>& allocation, size_t offset) {
  id<MTLBuffer> buffer = allocation->object->buffer;
  require_fit(buffer != nil, "out of memory: Metal cannot make a buffer of ", allocation->size,
              " bytes");
  @autoreleasepool {  // ARC autoreleases an object that hands out a pointer to its inside
    allocation->host = static_cast<std::byte*>([buffer contents]);
  }
  allocation->address = [buffer gpuAddress];

  const std::scoped_lock lock(mutex_);
  allocations_.emplace(allocation->host, allocation.get());
  allocation->device = shared_from_this();
  allocated_ += allocation->size;
  change_residency(objects_->residency, Residency::kAdd, buffer);
  residency_changed_ = true;
  return {allocation, allocation->host + offset};
}

void Device::forget(const Allocation& allocation) {
  const std::scoped_lock lock(mutex_);
  allocations_.erase(allocation.host);
  allocated_ -= allocation.size;
  change_residency(objects_->residency, Residency::kRemove, allocation.object->buffer);
}

Allocation* Device::find(const void* start, size_t bytes) const {
  const auto* first = static_cast<const std::byte*>(start);
  const std::scoped_lock lock(mutex_);
  const auto after = allocations_.upper_bound(first);
  if (after == allocations_.begin()) return nullptr;
  Allocation* found = std::prev(after)->second;
  return first + bytes <= found->host + found->size ? found : nullptr;
}

void Device::update_residency() {
  const std::scoped_lock lock(mutex_);
  if (std::exchange(beats_left_, kBeats) == 0) wake_.notify_one();
  if (std::exchange(residency_changed_, false)) {
    change_residency(objects_->residency, Residency::kRequest, nil);
  }
}

}  // namespace kapitsa::metal
