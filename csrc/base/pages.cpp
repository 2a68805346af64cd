#include "base/pages.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>

#include "base/check.h"

namespace kapitsa {

std::shared_ptr<std::byte> allocate_pages(size_t bytes) {
  if constexpr (kGuardedBuffers) {
    static constexpr std::align_val_t kPage{4096};
    return {new (kPage) std::byte[bytes](),
            [](std::byte* block) { ::operator delete[](block, kPage); }};
  }
  const bool huge = bytes >= kHugePage;
  const size_t mapped = std::max<size_t>(bytes, 1) + (huge ? kHugePage : 0);
  void* base = ::mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require(base != MAP_FAILED, "out of memory: cannot allocate ", bytes, " bytes");

  void* start = base;
  if (huge) {
    size_t space = mapped;
    std::align(kHugePage, bytes, start, space);
#ifdef MADV_HUGEPAGE
    ::madvise(start, bytes, MADV_HUGEPAGE);  // only a hint, so a refusal is no error
#endif
  }
  return {static_cast<std::byte*>(start), [base, mapped](std::byte*) { ::munmap(base, mapped); }};
}

}  // namespace kapitsa
