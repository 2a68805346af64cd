#include "buffers.h"

#include <sys/mman.h>

#include "traffic.h"

// clang-tidy comes without the sanitizer's header.
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" void __asan_poison_memory_region(const volatile void* start, size_t bytes);
extern "C" void __asan_unpoison_memory_region(const volatile void* start, size_t bytes);
// NOLINTEND(bugprone-reserved-identifier)

namespace emulation {

Buffer::Buffer(void* pages, size_t bytes, bool of_file)
    : host(pages), length(bytes), shared(of_file) {
  const std::scoped_lock lock(the_gpu);
  view =
      static_cast<char*>(::mmap(nullptr, mapped + kPage, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0));
  check(::mremap(host, 0, mapped, MREMAP_MAYMOVE | MREMAP_FIXED, view) == view,
        "a buffer's memory is not a shared mapping");
  ::mprotect(view, mapped, PROT_NONE);
  __asan_poison_memory_region(view + length, mapped - length);
  all.insert(this);
  meter_buffer(view, length);
  ++value("buffers");
  ++value("live_buffers");
}

Buffer::~Buffer() {
  const std::scoped_lock lock(the_gpu);
  check(!shared || ::msync(host, mapped, MS_ASYNC) == 0, "pages were unmapped under their buffer");
  __asan_unpoison_memory_region(view + length / 8 * 8, mapped - length / 8 * 8);
  ::munmap(view, mapped + kPage);
  if (!shared) ::munmap(host, mapped);
  all.erase(this);
  forget_buffer(view);
  --value("live_buffers");
}

void Buffer::allow(MTLResourceUsage usage) {
  if (std::exchange(allowed, usage) == usage) return;
  const int rights = ((usage & MTLResourceUsageRead) != 0 ? PROT_READ : 0) |
                     ((usage & MTLResourceUsageWrite) != 0 ? PROT_WRITE : 0);
  check(::mprotect(view, mapped, rights) == 0, "read-only pages were declared for writing");
}

Method Buffer::find(std::string_view selector) const {
  static const Methods methods = {{"contents", method<&Buffer::contents>()},
                                  {"gpuAddress", method<&Buffer::address>()}};
  return find_in(methods, selector);
}

Method ResidencySet::find(std::string_view selector) const {
  // Never destroyed: the host's heartbeat may run during exit.
  static const auto* methods = new Methods{{"addAllocation:", method<&ResidencySet::add>()},
                                           {"removeAllocation:", method<&ResidencySet::remove>()},
                                           {"commit", method<&ResidencySet::commit>()},
                                           {"requestResidency", method<&ResidencySet::request>()}};
  return find_in(*methods, selector);
}

}  // namespace emulation
