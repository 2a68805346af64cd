// A hostile Metal. Work runs as late as it may, a kernel can touch only the buffers that its
// encoder declared, Apple's limits are enforced, and any call that can fail can be made to.
#include <sys/mman.h>

#include "buffers.h"
#include "commands.h"
#include "libraries.h"

namespace emulation {
namespace {

struct Device : Object {
  Object* name() { return autorelease(new String("Emulated GPU")); }
  bool unified() { return true; }
  bool supports(MTLGPUFamily family) {
    return family - MTLGPUFamilyApple7 + 7 <= static_cast<NSInteger>(setting_or("family", 7));
  }
  size_t longest_buffer() { return setting_or("longest_buffer", size_t{4} << 30); }
  size_t working_set() { return setting_or("working_set", size_t{64} << 30); }
  Object* queue() { return new_queue(); }
  Object* residency_set(Object* /*descriptor*/, Object** /*error*/) { return new ResidencySet; }

  bool may_make(size_t length, MTLResourceOptions options) {
    check(options == MTLResourceStorageModeShared, "the host cannot address that storage");
    check(length > 0 && length <= longest_buffer(), "a buffer is empty or too long");
    return !fails_now("failing_buffer");
  }
  Object* buffer(size_t length, MTLResourceOptions options) {
    if (!may_make(length, options)) return nullptr;
    void* pages =
        ::mmap(nullptr, whole_pages(length), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANON, -1, 0);
    return pages != MAP_FAILED ? new Buffer(pages, length, false) : nullptr;
  }
  Object* shared_buffer(void* pages, size_t length, MTLResourceOptions options, void* deallocator) {
    check(reinterpret_cast<uintptr_t>(pages) % kPage == 0 && length % kPage == 0,
          "memory that is not copied must be whole pages of 16 KiB");
    check(deallocator == nullptr, "the emulation has no blocks");
    if (!may_make(length, options)) return nullptr;
    value("shared_bytes") += static_cast<int64_t>(length);
    return new Buffer(pages, length, true);
  }

  Object* library(String* source, CompileOptions* options, Object** error) {
    return new_library(source->text, options, error);
  }
  Object* pipeline(Pipeline* function, Object** error) {
    return new_pipeline(*function->kernel, error);
  }

  Method find(std::string_view selector) const override {
    static const Methods methods = {
        {"name", method<&Device::name>()},
        {"hasUnifiedMemory", method<&Device::unified>()},
        {"supportsFamily:", method<&Device::supports>()},
        {"maxBufferLength", method<&Device::longest_buffer>()},
        {"recommendedMaxWorkingSetSize", method<&Device::working_set>()},
        {"newCommandQueue", method<&Device::queue>()},
        {"newBufferWithLength:options:", method<&Device::buffer>()},
        {"newBufferWithBytesNoCopy:length:options:deallocator:", method<&Device::shared_buffer>()},
        {"newLibraryWithSource:options:error:", method<&Device::library>()},
        {"newComputePipelineStateWithFunction:error:", method<&Device::pipeline>()},
        {"newResidencySetWithDescriptor:error:", method<&Device::residency_set>()}};
    if (value("old_system") != 0 && selector.starts_with("newResidency")) return nullptr;
    return find_in(methods, selector);
  }
};

}  // namespace

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): the lambda is not called here
EMULATED_CLASS(MTLResidencySetDescriptor, "new", [] { return new Object; })

extern "C" Object* MTLCreateSystemDefaultDevice() {
  return value("no_device") + value("no_default_device") != 0 ? nullptr : new Device;
}

extern "C" Object* MTLCopyAllDevices() {
  auto* devices = new Array;
  if (value("no_device") == 0) devices->elements.emplace_back(autorelease(new Device));
  return devices;
}

}  // namespace emulation
